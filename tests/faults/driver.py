"""Kills, and stops, a process at every fault point of every scenario. Run in the test build.

Its first argument says after which deaths the recoverer is struck too: "once" for some
scenarios, or "twice" for all. Then come k and n, to run the k-th of n shares of the work.
Prints the names of the points that were hit, as JSON.
"""

import ctypes
import faulthandler
import itertools
import json
import os
import signal
import sys
import traceback

from scenario import arm, report
from scenarios import RECOVERED_TWICE, SCENARIOS

hit = set()


def strike(action, nth, signal_number, prepare=None):
    """Runs `action` in a child up to its nth fault point. Returns its pid; None if too few."""
    pid = os.fork()
    if not pid:
        try:
            ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: never outlive the driver
            _kept = prepare and prepare()
            arm(ctypes.c_long(nth), signal_number, ctypes.byref(report))
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    _, status = os.waitpid(pid, os.WUNTRACED)
    if os.WIFEXITED(status):
        assert os.WEXITSTATUS(status) == 0
        return None
    assert os.WIFSTOPPED(status) or os.WTERMSIG(status) == signal.SIGKILL
    hit.add(ctypes.string_at(ctypes.byref(report)).decode())
    return pid


def trial(make, first_death, nth, signal_number, order):
    """False once nth is past the last point. With `first_death`, the victim is a recoverer."""
    with make() as scenario:
        action = scenario.act
        if first_death:
            # A recoverer takes the lowest free seat: the victim's own, or else it must borrow that.
            if not strike(action, first_death, signal.SIGKILL, scenario.attach if order else None):
                return None
            action = scenario.recover
        pid = strike(action, nth, signal_number)
        if pid is None:
            return False
        try:
            if order == 2:  # before anyone's work can cover up what recovery missed
                getattr(scenario.shared, "check", scenario.recover)()
            scenario.carry_on(order % 2)
            if signal_number == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
                assert os.waitpid(pid, 0)[1] == 0
            scenario.verify()
        except BaseException as error:
            point = ctypes.string_at(ctypes.byref(report))
            error.add_note(f"{make}: {signal_number!r} at {point}, {nth=} {first_death=} {order=}")
            raise
    return True


def sweep(make, first_death=0):
    """False if `first_death` is past the last point."""
    cases = [*itertools.product((signal.SIGKILL, signal.SIGSTOP), (0, 1)), (signal.SIGKILL, 2)]
    for signal_number, order in cases:
        for nth in itertools.count(1):
            signal.alarm(30)
            outcome = trial(make, first_death, nth, signal_number, order)
            if outcome is None:
                return False
            if not outcome:
                break
    return True


if __name__ == "__main__":
    faulthandler.register(signal.SIGALRM, chain=True)  # a hang ends the run, and shows where
    share, shares = map(int, sys.argv[2:])
    for number, make in enumerate(SCENARIOS):
        if sys.argv[1] != "twice" and number % shares == share:
            sweep(make)
        if sys.argv[1] == "twice" or make in RECOVERED_TWICE:
            # Shared out by the first death, since a few scenarios take most of the time.
            for first_death in itertools.count(1 + share, shares):
                if not sweep(make, first_death):
                    break
    print(json.dumps(sorted(hit)))
