from nebulajax.protocol.framing import Unframer, frame
from nebulajax.protocol.messages import Input, Job, Prepare, Role, RowInput, RowLayout
from nebulajax.protocol.traffic import Command


def test_messages_survive_being_cut_anywhere():
    messages = [
        Prepare(1, 0, Role.TARGET, Job.VERIFY, [RowLayout([1], [1], 0, 5, 0)]),
        Input(1, [RowInput(3, [1, 2], 2), RowInput()]),
    ]
    data = b"".join(map(frame, messages))
    for cut in range(len(data)):
        unframer = Unframer(Command)
        assert unframer.feed(data[:cut]) + unframer.feed(data[cut:]) == messages
