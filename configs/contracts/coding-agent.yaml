# yaml-language-server: $schema=../schema/contract.schema.json
# Installs packages, clones one repository, pushes to agent/* and opens pull requests.
# It cannot push to main, approve or merge a pull request, or publish a package.
version: 1
agent: coding-agent
budget:
  destinations: 16
  bytes_out: 16MiB  # The model's rule has a budget of its own.
  window: 2h
include:
  - preset: anthropic@1
    with: {url: "https://model.example.test", credential: model-key}
    justification: ticket OPS-5100
  - preset: pypi@1
    with: {registry: "https://index.example.test/simple/", files: files.example.test}
  - preset: npm@1
    with: {registry: "https://packages.example.test/"}
  - preset: github-repo@1
    with:
      repo: acme/app
      host: git.example.test
      api: api.git.example.test
      push: "refs/heads/agent/*"
      pull_requests: true
      credential: git-token
    justification: ticket OPS-5101
