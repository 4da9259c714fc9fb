"""The interactive chat: reads lines, with editing and history, until the user leaves."""

import contextlib
import os
import re
import shlex
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from nebulajax.errors import NebulaError
from nebulajax.terminal.conversation import Conversation

_COMMANDS = ("/clear", "/system", "/image", "/help", "/bye")
_LEAVING = ("/bye", "/exit", "/quit")
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)
_HELP = """\
/clear        Forget the conversation
/system TEXT  Set the system prompt
/image FILE   Send an image with the next message
/bye          Leave, as Ctrl-D does
Ctrl-C stops a reply. Alt-Enter starts a new line. Up and Ctrl-R find earlier messages.
To send a message that looks like a command, begin it with a space."""


def converse(conversation: Conversation, *, keeps_history: bool) -> None:
    view = conversation.view
    session: PromptSession[str] = PromptSession(
        [("bold ansicyan", ">>> ")],
        prompt_continuation="... ",
        history=_open_history(conversation) if keeps_history else InMemoryHistory(),
        key_bindings=_key_bindings(),
        completer=WordCompleter(list(_COMMANDS), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )
    view.note(f"You are talking with {conversation.model.name}. /help lists the commands.")
    while True:
        view.note("")
        try:
            line = session.prompt()
            if line.rstrip() in _LEAVING:
                return
            _take_line(conversation, line)
        except EOFError:
            return
        except KeyboardInterrupt:
            view.note("Ctrl-D or /bye leaves.")
        except NebulaError as error:
            view.note(f"Error: {error}")
            if conversation.turns:
                view.note("The conversation is kept; /clear forgets it.")


def _take_line(conversation: Conversation, line: str) -> None:
    view = conversation.view
    command = _COMMAND.fullmatch(line)
    if not command:
        if line.strip():
            conversation.ask(line.strip())
    elif command[1] == "/clear":
        conversation.turns.clear()
        conversation.images.clear()
        view.note("The conversation is forgotten.")
    elif command[1] == "/system":
        conversation.system = command[2]
        view.note("The system prompt is set." if command[2] else "The system prompt is removed.")
    elif command[1] == "/image" and command[2]:
        conversation.attach(_path_of(command[2].strip()))
        view.note("The image goes with your next message.")
    else:
        view.note(
            _HELP if command[1] in (*_COMMANDS, "/?") else f"There is no {command[1]}.\n{_HELP}"
        )


def _path_of(typed: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    with contextlib.suppress(ValueError):
        if len(words := shlex.split(typed)) == 1 and not os.path.exists(typed):
            return Path(words[0])
    return Path(typed)


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def start_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


def _open_history(conversation: Conversation) -> History:
    """It holds the user's messages, so only they may read it."""
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "nebulajax", "history")
    try:
        path = path.expanduser()
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except (OSError, RuntimeError) as error:
        conversation.view.note(f"Messages are remembered only until you leave: {error}")
        return InMemoryHistory()
    return FileHistory(path)
