"""The commands validate, explain, diff and import. They need no root, daemon or Linux."""

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar

from ebpf_egress.cli.log_flags import add_source_flags
from ebpf_egress.cli.policy_flags import add_policy_flags, policy_flags
from ebpf_egress.config import scalars
from ebpf_egress.config.files import read_sources
from ebpf_egress.config.sources import PolicyError, Problem, Source
from ebpf_egress.errors import EgressError, InvalidInput
from ebpf_egress.model.flags import PolicyFlags
from ebpf_egress.policy import names
from ebpf_egress.policy.effective import Policy
from ebpf_egress.policy.importers import convert
from ebpf_egress.policy.importers.draft import Draft
from ebpf_egress.policy.load.assemble import assemble
from ebpf_egress.policy.load.contract import Spec, load
from ebpf_egress.policy.review import diff, explain, manifest, render, validate
from ebpf_egress.text import printable

T = TypeVar("T")

# `explain` prints these keys of its answer as text.
_EXPLAINED = (
    *("decision", "reason", "rule", "nearest_rule", "defined_at", "rule_destinations", "rule_permits"),
    *("class", "capability", "justification", "purpose", "requested_by", "approved_by", "expires_at"),
    *("shares", "enforced_by", "note"),
)


class LocatedProblem(TypedDict):
    """An error, warning or note as `--json` prints it."""

    file: str
    line: int | None
    message: str


class ImportedContract(TypedDict):
    agent: str
    contract: str
    notes: list[LocatedProblem]
    file: NotRequired[str]


def configure_validate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a contract, exception, run spec or folder")
    parser.add_argument("--strict", action="store_true", help="exit 1 on a warning")
    parser.add_argument(
        "--manifest",
        action="append",
        default=[],
        metavar="FILE",
        help="compare with a tool manifest or an MCP client's config (repeatable)",
    )
    _add_common(parser)


def validate_command(args: argparse.Namespace) -> int:
    now = _now(args)
    found = validate.validate(args.files, read_sources, now)
    manifests = []
    for path in args.manifest:
        try:
            manifests.append(manifest.read_manifest(_one_file(path)))
        except PolicyError as error:
            found.errors += error.problems
    missing: list[Problem] = []
    unused: list[Problem] = []
    if manifests and not found.errors:
        if len(found.policies) != 1:
            raise InvalidInput("--manifest needs one agent's contract, folder or run spec")
        missing, unused = manifest.drift(found.policies[0], manifests, now)
    if args.json:
        drift = [{**_located(p), "kind": "missing"} for p in missing]
        drift += [{**_located(p), "kind": "unused"} for p in unused]
        report = {
            "errors": list(map(_located, found.errors)),
            "warnings": list(map(_located, found.warnings)),
        }
        _print_json({"valid": not found.errors, "files": found.files, **report, "drift": drift})
    else:
        labelled = (("", found.errors), ("warning: ", found.warnings), ("drift: ", missing + unused))
        for label, problems in labelled:
            for problem in problems:
                print(problem._replace(message=label + problem.message), file=sys.stderr)
        counts = {"file": len(found.files), "error": len(found.errors), "warning": len(found.warnings)}
        counts |= {"difference": len(missing + unused)} if manifests else {}
        print(", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items()))
    return 2 if found.errors else int(bool(missing or unused or (args.strict and found.warnings)))


def configure_explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", nargs="?", metavar="METHOD", help="default: GET; CONNECT is opaque TLS")
    parser.add_argument("url", metavar="URL", help="https://, http://, tcp:// or udp://")
    parser.add_argument("--run", help="use this run's recorded policy, in place of the policy flags")
    add_source_flags(parser)
    parser.add_argument("-H", "--header", action="append", default=[], metavar="'NAME: VALUE'")
    parser.add_argument("--body-size", type=_typed(scalars.size), metavar="SIZE")
    parser.add_argument("--download", action="store_true", help="the response is a file")
    parser.add_argument(
        "--operation",
        action="append",
        default=[],
        help="a git, GraphQL or MCP operation, as the log spells it",
    )
    parser.add_argument("--address", type=_typed(names.parse_address), help="what the host resolves to")
    _add_common(parser)
    add_policy_flags(parser)


def explain_command(args: argparse.Namespace) -> int:
    address = args.address and str(args.address)
    request = explain.DescribedRequest(
        args.url, args.method, args.header, args.body_size, args.download, address, args.operation
    )
    flags = policy_flags(args)
    if not args.run and (args.dir or args.until or args.key):
        raise InvalidInput("--dir, --until and --key are for the log of a run; give --run")
    if flags["within"]:
        raise InvalidInput(
            "a child has its parent's reach at most; explain the parent or the child with --run"
        )
    if not args.run:
        now = _now(args)
        answer = explain.explain(assemble(flags, read_sources, now), request, now)
    elif any(flags.values()):
        raise InvalidInput("--run uses the policy that the run recorded; leave out the policy flags")
    else:
        answer = _explain_past(args, request)
    if args.json:
        _print_json({**answer, "run_id": args.run} if args.run else answer)
    else:
        for key in (*_EXPLAINED, *(("at",) if args.run or args.at is not None else ())):
            if value := answer.get(key):
                print(printable(f"{key + ':':<19}{', '.join(value) if isinstance(value, list) else value}"))
    return int(answer["decision"] != "allow")


def configure_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a contract, exception, run spec or folder; empty if new")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument("--format", choices=("text", "json", "markdown"), default="text")
    parser.add_argument("--markdown", dest="format", action="store_const", const="markdown")
    _add_common(parser)


def diff_command(args: argparse.Namespace) -> int:
    now = _now(args)
    old, new = _policy_at(args.old, now), _policy_at(args.new, now)
    some = old or new
    if some is None:
        raise InvalidInput("both files are empty")
    nothing = Policy(some.agent, some.identity, replace(some.budget, credentials=()), capped=some.capped)
    changes = diff.diff(old or replace(nothing, deny=some.deny), new or replace(nothing, deny=some.deny), now)
    if args.json or args.format == "json":
        _print_json({kind: [change.as_json() for change in them] for kind, them in changes._asdict().items()})
    else:
        print(render.as_markdown(changes) if args.format == "markdown" else render.as_text(changes))
    return int(bool(changes.widened))


def configure_import(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--from", dest="format", choices=convert.FORMATS, help="default: told from the file")
    parser.add_argument(
        "--select", metavar="NAME", help="which service, policy or list, if there are several"
    )
    parser.add_argument(
        "--agent", type=_typed(scalars.agent), help="default: the service's or the file's name"
    )
    parser.add_argument("--deep-wildcards", action="store_true", help='in a plain list, "*." is any depth')
    parser.add_argument("-o", "--output", metavar="PATH", help="a new file, or FOLDER/ for a contract each")
    parser.add_argument("--json", action="store_true", help="print JSON")


def import_command(args: argparse.Namespace) -> int:
    drafts = convert.convert(_one_file(args.file), args.format, args.deep_wildcards)
    to_folder = bool(args.output) and (args.output.endswith(("/", os.sep)) or os.path.isdir(args.output))
    if args.select or args.agent or not to_folder:
        named = args.agent if args.agent in [draft.name for draft in drafts] else None
        drafts = [convert.select(drafts, args.select or named)]
    results = [_imported(draft, args.agent or convert.agent_name(draft)) for draft in drafts]
    if args.output:
        output = Path(args.output)
        stems = [re.sub("[/:]", "-", result["agent"]) for result in results]
        _write_new([output / f"{stem}.yaml" for stem in stems] if to_folder else [output], results)
    if args.json:
        _print_json({"contracts": results})
        return 0
    for note in sorted({note.message: note for draft in drafts[::-1] for note in draft.notes}.values()):
        print(note._replace(message=f"note: {note.message}"), file=sys.stderr)
    for result in results:
        print(printable(f"wrote {result['file']}") if args.output else result["contract"].rstrip("\n"))
    return 0


def _imported(draft: Draft, agent: str) -> ImportedContract:
    return {"agent": agent, "contract": draft.as_yaml(agent), "notes": list(map(_located, draft.notes))}


def _write_new(paths: list[Path], results: list[ImportedContract]) -> None:
    for path in paths:
        if path.exists() or paths.count(path) > 1:
            raise InvalidInput(f"{path}: would be overwritten; move it, or choose another --output")
    for path, result in zip(paths, results, strict=True):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(result["contract"], encoding="utf-8")
        except OSError as error:
            raise EgressError(f"{path}: {error.strerror}") from None
        result["file"] = str(path)


def _policy_at(path: str, now: float) -> Policy | None:
    """Load a policy, or return None if the path is empty. It is read once, since it may be a pipe."""
    files = read_sources(path)
    if not any(data.strip() for _, data in files):
        return None
    is_spec = len(files) == 1 and isinstance(load(Source(*files[0]), []), Spec)
    flags: PolicyFlags = {"spec": path} if is_spec else {"contracts": [path]}
    return assemble(flags, lambda wanted: files if wanted == path else read_sources(wanted), now)


def _explain_past(args: argparse.Namespace, request: explain.DescribedRequest) -> explain.Explanation:
    from ebpf_egress.audit.analysis.past_verdicts import explain_past
    from ebpf_egress.cli import log_sources

    log = log_sources.log_with_run(args, args.run)
    answer = explain_past(log.events(run=args.run, until=args.until), request, args.at)
    if answer is None:
        raise EgressError(f'the audit log in {log.folder} has no policy for a run "{args.run}"')
    log_sources.say_chain(log)
    return answer


def _one_file(path: str) -> Source:
    if os.path.isdir(path):
        raise InvalidInput(f"{path}: this is a folder; give one file")
    return Source(*read_sources(path)[0])


def _add_common(parser: argparse.ArgumentParser) -> None:
    at = _typed(lambda text: scalars.moment(text, assume_utc=True))
    parser.add_argument("--at", type=at, metavar="TIME", help="judge as of this time (UTC if it has no zone)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    # Otherwise argparse refuses a flag between two positionals, as in `explain POST -c FILE URL`.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]


def _typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    def convert_argument(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(printable(f'"{text}": {error}')) from None

    return convert_argument


def _now(args: argparse.Namespace) -> float:
    return time.time() if args.at is None else float(args.at)


def _located(problem: Problem) -> LocatedProblem:
    return {"file": problem.place.file, "line": problem.place.line or None, "message": problem.message}


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
