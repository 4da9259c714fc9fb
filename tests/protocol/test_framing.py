from nebulajax.protocol.framing import Unframer, frame
from nebulajax.protocol.messages import Role, Sampling
from nebulajax.protocol.steps import Feed, Join, Restore, Step
from nebulajax.protocol.traffic import Command


def test_messages_survive_being_cut_anywhere():
    messages = [
        Step(1, 0, [Join(0, [1, 2], 9, Sampling(), [3])], [], [Restore(0, Role.TARGET, 0, 1)]),
        Feed(1, [0], [3], [[4]], [2], [3], drafts=[[5, 6]], confidences=[[0.5, 0.25]]),
    ]
    data = b"".join(map(frame, messages))
    for cut in range(len(data)):
        unframer = Unframer(Command)
        assert unframer.feed(data[:cut]) + unframer.feed(data[cut:]) == messages
