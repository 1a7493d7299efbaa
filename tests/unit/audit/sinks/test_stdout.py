from ebpf_egress.audit.journal import open_journal
from ebpf_egress.config.settings import Settings
from tests.support.events import decision
from tests.support.logs import files


class NoneUnlogged:
    def get(self):
        return 0


def test_new_records_are_copied_to_standard_output(tmp_path, folder, capfdbinary):
    settings, outputs = Settings(state_dir=str(tmp_path), audit_stdout=True), []
    for _ in range(2):
        journal = open_journal(settings, None, lambda _: None, NoneUnlogged())
        journal.emit_decisions([decision()] * 3)
        journal.close()
        outputs.append(capfdbinary.readouterr().out)

    assert b"".join(outputs) == files(folder)[0].read_bytes()
    assert outputs[1].count(b"\n") == 4  # The last is the checkpoint that a daemon leaves.
