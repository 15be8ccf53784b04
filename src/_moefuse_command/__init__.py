"""Start the `moefuse` command. This is outside the package, which imports torch before any of its own code can run."""

import gc
import os
import signal
from typing import Any


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _leave)
    gc.disable()  # What imports make lives to the end, and searching it for garbage takes a quarter of their time.
    from moefuse import cli

    gc.freeze()
    gc.enable()
    return cli.main()


def _leave(number: int, frame: Any) -> None:
    """Exit at once: outside a command nothing needs cleaning up, and an exception may crash an extension's import."""
    try:
        os.write(2, b"moefuse: interrupted\n")
    finally:
        os._exit(128 + number)
