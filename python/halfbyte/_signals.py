"""Makes termination signals stop a run as Ctrl-C does."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from . import _native

# A second one of these stops waiting for the save. The others are ignored while the run saves.
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


@contextlib.contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Turns each signal that would terminate the process into a `KeyboardInterrupt` in the block, and then `SystemExit`.

    A signal that the program handles or ignores is left as it is. Only the main thread can install handlers.
    """
    process_id = os.getpid()
    received_signals: list[int] = []

    def raise_interrupt(number: int, _: object) -> None:
        if os.getpid() != process_id:
            # A forked child inherits this handler, and has no run to save.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        received_signals.append(number)
        raise KeyboardInterrupt if number in _KEYBOARD_SIGNALS else _native.Terminated

    numbers = _native.TERMINATION_SIGNALS if threading.current_thread() is threading.main_thread() else []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, raise_interrupt)
        yield
    except KeyboardInterrupt:
        if received_signals:
            raise SystemExit(128 + received_signals[0]) from None
        raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
