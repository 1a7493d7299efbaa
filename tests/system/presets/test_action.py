"""The GitHub Action's definition and its script. Neither has run on GitHub."""

import os
import subprocess
import sys

import yaml

from tests.support.paths import REPOSITORY

ACTIONLINT = REPOSITORY / ".cache/actionlint/bin/actionlint"
ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())
CONTRACT = """
version: 1
agent: ci
rules: [{id: api, destination: "https://api.test/v1", credential: api-key}]
"""
WORKFLOW = """
on: push
jobs:
  agent:
    runs-on: ubuntu-latest
    steps:
      - id: agent
        uses: ./action
        with: {contract: contract.yaml, run: make, fail-on-deny: true, credentials: "a=${{ secrets.A }}"}
      - run: echo "${{ steps.agent.outputs.state }} ${{ steps.agent.outputs.run-id }}"
"""


def test_actionlint_accepts_a_workflow_that_uses_it(tmp_path):
    def lint(workflow):
        (tmp_path / ".github/workflows/agent.yml").write_text(workflow)
        return subprocess.run([ACTIONLINT], cwd=tmp_path, capture_output=True, text=True).stdout

    for folder in (".git", ".github/workflows", "action"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "action/action.yml").write_text((REPOSITORY / "action.yml").read_text())
    assert lint(WORKFLOW) == ""
    assert 'missing input "contract"' in lint(WORKFLOW.replace("contract: contract.yaml, ", ""))


def run_step(site, **inputs):
    """Do what a runner does with the action's last step."""
    step = ACTION["runs"]["steps"][-1]
    given = {name: each.get("default") for name, each in ACTION["inputs"].items()} | inputs
    variables = {name: given[text.split()[1].removeprefix("inputs.")] for name, text in step["env"].items()}
    summary, output = site.write("summary.md", ""), site.write("output", "")
    variables |= {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_OUTPUT": str(output)}
    variables |= {"GITHUB_ACTION_PATH": str(REPOSITORY)}
    variables["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    result = site.run("bash", "-ec", step["run"], env=variables)
    return result, summary.read_text(), output.read_text()


def test_the_script_enforces_keeps_the_secret_and_writes_the_summary(site):
    api = site.world.https("api.test")
    inputs = {"contract": str(site.write("ci.yaml", CONTRACT)), "credentials": "api-key = s3cret-value\r\n\n"}
    command = "env\ncurl -sf https://api.test/v1/x >/dev/null\ncurl -s https://unlisted.test/ || true"
    result, summary, output = run_step(site, **inputs, run=command)
    assert result.returncode == 0, result.stderr
    assert api.requests[0].headers["Authorization"] == "Bearer s3cret-value"
    assert "s3cret" not in result.stdout + result.stderr + summary and "GITHUB_OUTPUT" not in result.stdout
    assert "unlisted.test" in summary and output.endswith("state=completed\n")

    result, summary, _ = run_step(site, **inputs, run=command, **{"fail-on-deny": "true"})
    assert result.returncode == 121 and "unlisted.test" in summary


def test_a_missing_secret_or_contract_stops_the_step(site):
    for inputs in ({"credentials": "api-key="}, {}):
        result, summary, _ = run_step(site, contract="absent.yaml", run="echo started", **inputs)
        assert (result.returncode, result.stdout, summary) == (125, "", "")
