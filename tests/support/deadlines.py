"""These helpers are for tests whose subject is time itself, such as a run's window or a rule's expiry."""

import time


def before_deadline(prepare):
    """Call `prepare(seconds)`, which sets a deadline that far ahead and has work to do before it passes.

    A busy machine may miss a short deadline. So if `prepare` fails after the time is up, it is called again
    with longer. A failure while there was still time is a real one, and is raised at once.
    """
    for seconds in (2, 10):
        deadline = time.monotonic() + seconds
        try:
            return prepare(seconds)
        except Exception:
            if time.monotonic() < deadline:
                raise
    return prepare(40)


def let_pass(deadline, clock=time.monotonic):
    """Return once `clock` is past a deadline that the product was given.

    Nothing announces such a moment, since the kernel only compares the deadline with its clock at each send.
    """
    while (left := deadline - clock()) > 0:
        time.sleep(left)
