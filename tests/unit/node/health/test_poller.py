import threading

from ebpf_egress.node.health import poller
from ebpf_egress.node.health.checks import NamedCheck
from ebpf_egress.node.health.findings import MOST_FINDINGS, HealthFinding
from ebpf_egress.node.health.poller import CheckPoller
from tests.support.dns import on_loop, until


class Descriptors:
    none_left = False

    def exhausted(self):
        return self.none_left


def polling(descriptors=None, **checks):
    named = [NamedCheck(name, "fine", in_thread=check) for name, check in checks.items()]
    return CheckPoller(named, descriptors or Descriptors())


@on_loop
async def test_a_check_that_hangs_holds_up_no_report_and_is_named(monkeypatch):
    monkeypatch.setattr(poller, "WAIT_SECONDS", 0.01)
    monkeypatch.setattr(poller, "STUCK_SECONDS", 0)
    released = threading.Event()
    checks = polling(disk=lambda: released.wait(60) and [])
    await checks.refresh(1)
    await until(lambda: checks.findings("disk"))
    await checks.refresh(1)
    assert "has waited" in checks.findings("disk")[0].cause
    released.set()
    await until(lambda: not checks.findings("disk"))


@on_loop
async def test_a_check_that_raises_hides_no_other_and_findings_are_bounded():
    many = [HealthFinding("warn", "slight", "wait", str(number)) for number in range(99)]
    checks = polling(buggy=lambda: 1 / 0, busy=lambda: [*many, HealthFinding("fail", "grave", "act", "z")])
    await checks.refresh(1)
    await until(lambda: checks.findings("busy"))
    assert "ZeroDivisionError" in checks.findings("buggy")[0].cause
    found = checks.findings("busy")
    assert (len(found), found[0].cause, found[-1].cause) == (MOST_FINDINGS, "grave", "slight (and 90 more)")


@on_loop
async def test_files_are_not_blamed_when_descriptors_run_out(monkeypatch):
    monkeypatch.setattr(poller, "WAIT_SECONDS", 60)
    descriptors = Descriptors()

    def unreadable():
        descriptors.none_left = True
        return [HealthFinding("fail", "cannot be read", "mend it")]

    checks = polling(descriptors, credentials=unreadable)
    await checks.refresh(1)
    assert descriptors.none_left and not checks.findings("credentials")
