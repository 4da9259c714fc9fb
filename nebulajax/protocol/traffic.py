"""All that crosses a worker's channel once it has been started."""

from nebulajax.protocol import messages, start, steps

Command = steps.Step | steps.Feed
Report = steps.Started | steps.Ran | steps.Saved
Health = messages.Progress | messages.Ready | messages.Alive | messages.Failed
FromWorker = Report | Health | start.Held
