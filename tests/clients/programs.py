"""Other people's agents: how each is installed, pointed at a server, and given one task.

The settings are those of docs/clients.md, with telemetry and updates turned off, and twice the
context, because the tiny model has a token for nearly every byte.
"""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.programs import from_conda_forge
from benchmarks.sdist import CACHE

FOLDER = CACHE / "clients"
PACKAGES = {
    "@openai/codex": "0.177.3",
    "@anthropic-ai/claude-code": "2.1.358",
    "opencode-ai": "1.19.5",
    "cline": "3.0.76",
    "@continuedev/cli": "1.5.47",
    "ai": "7.1.5",
    "@ai-sdk/openai": "4.0.133",
    "@ai-sdk/openai-compatible": "3.0.103",
    "@ai-sdk/anthropic": "4.0.119",
    "zod": "4",
}
TASK = "What does note.txt say?"
_MODULES = FOLDER / "node_modules"
_CAT = "cat note.txt"


@dataclass(frozen=True)
class Program:
    """In `command`, `environment` and `files`, $URL is the server and $WORK the working folder."""

    command: list
    calls: list
    """The tools and arguments with which it reads note.txt, one for each step."""
    environment: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    """By their path from the home folder."""


_CODEX = """
model = "local"
model_provider = "llamakv"
model_context_window = 131072
check_for_update_on_startup = false

[model_providers.llamakv]
name = "llamakv"
base_url = "$URL/v1"

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
apps = false
"""
_OPENCODE = {
    "model": "llamakv/local",
    "autoupdate": False,
    "share": "disabled",
    "provider": {
        "llamakv": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "$URL/v1"},
            "models": {"local": {"limit": {"context": 131072, "output": 8192}}},
        }
    },
}
_CLINE = {
    "version": 1,
    "lastUsedProvider": "openai-compatible",
    "providers": {
        "openai-compatible": {
            "settings": {
                "provider": "openai-compatible",
                "apiKey": "none",
                "model": "local",
                "baseUrl": "$URL/v1",
            },
            "updatedAt": "2026-01-01T00:00:00.000Z",
            "tokenSource": "manual",
        }
    },
}
_CONTINUE = """
name: local
version: 1.0.0
schema: v1
models:
  - name: llamakv
    provider: openai
    model: local
    apiBase: $URL/v1
    apiKey: none
    capabilities: [tool_use]
    defaultCompletionOptions:
      contextLength: 131072
"""


def _ai_sdk(provider):
    script = Path(__file__).with_name("ai_sdk.mjs").read_text()
    command = ["node", "--input-type=module", "--eval", script, provider, "$URL/v1", TASK]
    return Program(command, [("read", {"path": "note.txt"})])


PROGRAMS = {
    "codex": Program(
        [_MODULES / ".bin/codex", "exec", "--skip-git-repo-check", TASK],
        [("exec_command", {"cmd": _CAT}), ("goals.get_goal", {})],
        files={".codex/config.toml": _CODEX},
    ),
    # Under the name of one of its own models, it sends a custom tool, in an input item.
    "codex-default-model": Program(
        [_MODULES / ".bin/codex", "exec", "--skip-git-repo-check", TASK],
        [("exec", {"input": f'text((await tools.exec_command({{cmd: "{_CAT}"}})).output);'})],
        files={".codex/config.toml": _CODEX.replace('model = "local"', "")},
    ),
    "claude-code": Program(
        [_MODULES / "@anthropic-ai/claude-code-linux-x64/claude", "--print", TASK],
        [
            ("Read", {"file_path": "$WORK/note.txt"}),
            ("ToolSearch", {"query": "select:CronList", "max_results": 1}),
            ("CronList", {}),
        ],
        environment={
            "ANTHROPIC_BASE_URL": "$URL",
            "ANTHROPIC_AUTH_TOKEN": "none",
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "131072",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
        },
    ),
    "opencode": Program(
        [_MODULES / "opencode-linux-x64/bin/opencode", "run", TASK],
        [("read", {"filePath": "$WORK/note.txt"})],
        environment={
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
            "npm_config_offline": "true",
        },
        files={".config/opencode/opencode.json": json.dumps(_OPENCODE)},
    ),
    "cline": Program(
        [_MODULES / "@cline/cli-linux-x64/bin/cline", "--act", TASK],
        [("run_commands", {"commands": [_CAT]})],
        environment={
            "CLINE_TELEMETRY_DISABLED": "1",
            "CLINE_NO_AUTO_UPDATE": "1",
            "CLINE_SESSION_BACKEND_MODE": "local",
        },
        files={".cline/data/settings/providers.json": json.dumps(_CLINE)},
    ),
    "continue": Program(
        [_MODULES / ".bin/cn", "--print", TASK],
        [("Read", {"filepath": "note.txt"})],
        environment={"CONTINUE_METRICS_ENABLED": "0", "CONTINUE_API_BASE": "$URL/continue/"},
        files={".continue/config.yaml": _CONTINUE},
    ),
    **{f"ai-sdk-{name}": _ai_sdk(name) for name in ("compatible", "responses", "anthropic")},
}


def node_folder():
    return from_conda_forge("node", "nodejs 22.*").parent


def install():
    """Without the packages' own install scripts."""
    manifest = json.dumps({"private": True, "dependencies": PACKAGES})
    done = FOLDER / "installed"
    path = f"{node_folder()}{os.pathsep}{os.environ['PATH']}"
    if not done.exists() or done.read_text() != manifest:
        FOLDER.mkdir(parents=True, exist_ok=True)
        (FOLDER / "package.json").write_text(manifest)
        command = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(command, cwd=FOLDER, env=os.environ | {"PATH": path}, check=True)
        done.write_text(manifest)


def run(program, url, home, seconds):
    """Run it in `home`/work, with none of this user's settings, keys or environment."""
    work = home / "work"
    (home / "node_modules").symlink_to(_MODULES)

    def filled(text):
        return str(text).replace("$URL", url).replace("$WORK", str(work))

    for name, text in program.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(filled(text))
    environment = {"HOME": home, "PATH": f"{node_folder()}:/usr/bin:/bin", "DO_NOT_TRACK": 1}
    return subprocess.run(
        [filled(word) for word in program.command],
        cwd=work,
        env={name: filled(value) for name, value in (environment | program.environment).items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=seconds,
    )
