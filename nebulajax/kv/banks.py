"""The states of a bank (appendix E.2): one batch's pages, with its own transfer buffers."""

import enum

BANKS = 2


class BankState(enum.Enum):
    FREE = 0
    FILLING = 1
    READY = 2
    COMPUTING = 3
    EXPORTING = 4  # The paper's name for a write-back.

    def advance_to(self, state: "BankState") -> "BankState":
        """Returns `state`, which must be the next in the cycle (Eq. E.2)."""
        assert state.value == (self.value + 1) % len(BankState), f"bank went {self} to {state}"
        return state
