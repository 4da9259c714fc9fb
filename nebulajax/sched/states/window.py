"""KV for a sliding window. The host store has all of it, and a device goes round a ring."""

from nebulajax.sched.states.paged import Paged


class Window(Paged):
    # Those rounds may have overwritten the start of the window.
    survives_dropped_rounds = False


KIND = Window()
