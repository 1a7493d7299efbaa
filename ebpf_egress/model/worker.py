"""The messages between the daemon and a broker worker, and what both processes must agree on.

A message that expects a reply carries a `call` number, which the reply repeats. `run` is a run's number in
the kernel's ledger.
"""

from msgspec import Struct

from ebpf_egress.model.events import BrokerEvent, FlowAtEnd, Process
from ebpf_egress.model.holds import Attempt, HoldOutcome
from ebpf_egress.model.outflow import Outflow
from ebpf_egress.model.proxy import UpstreamProxy
from ebpf_egress.model.reasons import Reason
from ebpf_egress.model.stored_policy import StoredPolicy, StoredRule

# A daemon adopts the last one's workers only if this is the same. Raise it with any change that the code on
# either side of an upgrade would misread, in these messages or in the events and policies that they carry.
WORKER_PROTOCOL = b"1"
# A sandbox reaches /v1/fetch and /v1/narrow at this address.
API_ADDRESS = "192.0.0.8"
# The daemon resets a run's further connections while this many are open in the broker.
MAX_RUN_CONNECTIONS = 512
# A longer path is cut short in its event.
LOGGED_PATH_BYTES = 1024
# The daemon kills a worker that takes longer than this to confirm a new policy or the end of a run.
WORKER_REPLY_SECONDS = 20
# The daemon, and each worker, keeps the tokens of this many pairs of a source and an identity.
MAX_ISSUED_TOKENS = 4096


class OriginalDestination(Struct, frozen=True, gc=False):
    """The kernel recorded this address, port and process before it redirected a connection to the broker."""

    address: str
    port: int
    process: Process | None = None
    # If this is set, the address is a synthetic one of this name, and a `tcp://` rule covers the port.
    relayed_host: str | None = None
    # If this is set, only --on-deny brought the connection here. It is empty for a shared address.
    unlisted_host: str | None = None
    names: tuple[str, ...] = ()  # The sandbox resolved these to the address, the latest first.


class RunView(Struct, frozen=True, kw_only=True):
    """This is all that a worker knows of a run. `revision` rises with each change."""

    number: int
    id: str
    aliases: tuple[str, ...]
    policy: StoredPolicy
    # This gives the ledger's number for each rule that counts against a share, by the rule's id.
    budgeted_rules: dict[str, int]
    # The run's time is the boot clock plus this many seconds.
    clock_offset: float
    observe: bool
    revision: int
    # No tunnel may use these addresses and ports, since the sandbox has them for an inspected name too.
    shared: frozenset[tuple[str, int]] = frozenset()
    # If this is set, the worker asks the daemon before it refuses what a person could approve.
    asks: bool = False
    hold_for: float = 0
    narrowings: int = 0
    # If this is set, a flow that meets the run's end is paused, and not refused.
    stalls: bool = False
    # The run has ended, and all its flows are paused.
    paused: bool = False
    # The connections of the run with this number carry on under this one.
    follows: int = 0


class HostAddresses(Struct, frozen=True):
    """The daemon's answer to `locate` lists the addresses that at least one rule may reach for a host."""

    # Anything but ALLOWED says why there is no address.
    reason: Reason
    # The ledger knows the host's name by this number, which is 0 for a host that is itself an address.
    name_number: int = 0
    addresses: tuple[str, ...] = ()
    # These are the `addresses` that lead to the node itself, directly or through NAT64 or 6to4.
    own: tuple[str, ...] = ()
    ttl: float = 0
    cause: str | None = None  # This may say more than `reason` does.


class WorkerMessage(Struct, frozen=True, tag=True):
    """Every message is a JSON object whose `type` is the name of its class."""


class WorkerSettings(WorkerMessage, frozen=True):
    """The daemon sends this first."""

    pin_dir: str
    ca_dir: str
    credentials_dir: str
    in_flight_dir: str
    upstream_ca: str | None
    credential_sources: tuple[str, ...] = ()  # The daemon fetches the credentials of these names.
    proxy: UpstreamProxy | None = None


class UpdateRun(WorkerMessage, frozen=True):
    """The worker must put this view in force. It replies with `CallDone` if there is a `call`."""

    view: RunView
    call: int | None = None


class ServeConnection(WorkerMessage, frozen=True):
    """The worker must serve the socket that is attached to this message."""

    run: int
    destination: OriginalDestination


class ForgetRun(WorkerMessage, frozen=True):
    """The worker must reset the run's connections, send its last events and reply with `CallDone`."""

    call: int
    run: int


class MeasureOutflow(WorkerMessage, frozen=True):
    """The worker must reply with `OutflowMeasured` for the run's upstream connections, then `CallDone`."""

    call: int
    run: int


class SetLogWritable(WorkerMessage, frozen=True):
    """The worker must refuse new requests while the audit log cannot be written."""

    writable: bool


class ForgetHostAddresses(WorkerMessage, frozen=True):
    """The node has gained an address, so the worker must not use its cached `HostAddresses` again."""


class SuspendWorker(WorkerMessage, frozen=True):
    """The worker must send its events and cookies, reply with `WorkerSuspended`, and then send nothing more.

    Until `ResumeWorker`, the flows under way carry on, and new requests and tunnels wait.
    """

    call: int


class ResumeWorker(WorkerMessage, frozen=True):
    """A new daemon sends this. The worker must put these views in force and end its other runs.

    It then sends what it held back, repeats its unanswered questions and replies with `CallDone`.
    """

    call: int
    views: list[RunView]


class ShareCookies(WorkerMessage, frozen=True):
    """Origins gave the run these cookies. This goes both ways, so that a session survives a restart.

    A worker that receives it must report the run's new cookies from then on.
    """

    run: int
    digests: list[bytes]


class LocateAnswer(WorkerMessage, frozen=True):
    call: int
    located: HostAddresses


class NarrowAnswer(WorkerMessage, frozen=True):
    """`problem` is None once the narrowing is in force, and otherwise tells the agent what was wrong."""

    call: int
    problem: str | None


class LoggedAnswer(WorkerMessage, frozen=True):
    """The events before the question are in the log. Those after it come after record `seq`."""

    call: int
    seq: int


class HoldAnswer(WorkerMessage, frozen=True):
    """`once` is a rule for this request alone. It lapses when the run's `narrowings` are no longer these."""

    call: int
    outcome: HoldOutcome | None
    once: StoredRule | None = None
    narrowings: int = 0


class IssuedToken(WorkerMessage, frozen=True):
    """A source gave this token for an identity. The times are on the boot clock."""

    name: str
    identity: str | None
    value: bytes
    issued_at: float
    refresh_at: float
    use_until: float

    def __repr__(self) -> str:
        return f"IssuedToken({self.name!r}, {self.identity!r})"


class TokenAnswer(WorkerMessage, frozen=True):
    """Any new token has been sent before this."""

    call: int


MessageToWorker = (
    WorkerSettings
    | LoggedAnswer
    | UpdateRun
    | ServeConnection
    | ForgetRun
    | MeasureOutflow
    | SetLogWritable
    | ForgetHostAddresses
    | SuspendWorker
    | ResumeWorker
    | ShareCookies
    | LocateAnswer
    | NarrowAnswer
    | HoldAnswer
    | IssuedToken
    | TokenAnswer
)


class RecordDecisions(WorkerMessage, frozen=True):
    """The daemon must add the run's identity to these events and log them."""

    run: int
    events: list[BrokerEvent]


class LoggedQuestion(WorkerMessage, frozen=True):
    """The daemon must reply with `LoggedAnswer` once the events that came before this are in the log."""

    call: int


class FlowCut(WorkerMessage, frozen=True):
    """This flow was open when its run ended, so `run_ended` must list it."""

    run: int
    flow: FlowAtEnd


class ConnectionCounts(WorkerMessage, frozen=True):
    """These are the changes since the last such message.

    A drained connection is still open, but nothing that it sent is left in the broker.
    """

    run: int
    closed: int
    drained: int


class CallDone(WorkerMessage, frozen=True):
    call: int


class OutflowMeasured(WorkerMessage, frozen=True):
    run: int
    outflow: Outflow


class WorkerSuspended(WorkerMessage, frozen=True):
    call: int
    open_flows: int


class LocateQuestion(WorkerMessage, frozen=True):
    """The daemon must resolve the host and reply with `LocateAnswer`. It logs the lookup for `process`."""

    call: int
    run: int
    host: str
    port: int
    process: Process | None


class NarrowQuestion(WorkerMessage, frozen=True):
    """The daemon must narrow the run, as its agent or a rule asked, and reply with `NarrowAnswer`."""

    call: int
    run: int
    drop: list[str]
    rule: str | None = None


class HoldQuestion(WorkerMessage, frozen=True):
    """The worker has denied this attempt. The daemon replies with `HoldAnswer` when any hold is over."""

    call: int
    run: int
    attempt: Attempt
    process: Process | None


class HoldWithdrawn(WorkerMessage, frozen=True):
    """The request of this `HoldQuestion` no longer waits."""

    call: int


class TokenQuestion(WorkerMessage, frozen=True):
    """The daemon must fetch a token if one is due, and reply with `TokenAnswer`."""

    call: int
    name: str
    identity: str | None
    rejected: float | None  # An origin answered 401 to the token that has this `issued_at`.


class CredentialMasked(WorkerMessage, frozen=True):
    """A response from this host held the credential, so the daemon must raise an alert."""

    run: int
    name: str
    host: str


MessageFromWorker = (
    RecordDecisions
    | LoggedQuestion
    | FlowCut
    | ConnectionCounts
    | CallDone
    | OutflowMeasured
    | WorkerSuspended
    | ShareCookies
    | LocateQuestion
    | NarrowQuestion
    | HoldQuestion
    | HoldWithdrawn
    | TokenQuestion
    | CredentialMasked
)


class LeftWorker(Struct, frozen=True):
    pid: int
    # This gives each run's open connections, and how many of them are drained.
    connections: dict[int, tuple[int, int]]


class WorkerHandover(Struct, frozen=True):
    """A daemon that stops leaves this for the next, with the channels of its suspended workers."""

    workers: list[LeftWorker]
    cookies: dict[int, list[bytes]]
