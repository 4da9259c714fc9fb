"""All that crosses a worker's channel once it has been started."""

from nebulajax.protocol import messages, seats

Command = messages.Prepare | messages.Input | seats.Changes
Report = messages.Started | messages.Finished | messages.Retired | seats.SeatReport
FromWorker = Report | messages.Progress | messages.Ready | messages.Alive | messages.Failed
