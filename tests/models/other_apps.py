"""Lay models out as Ollama and LM Studio do."""

import hashlib
import json
import shutil

LIBRARY = "registry.ollama.ai/library"


def add_to_ollama(store, name, **layers):
    """`name` is HOST/NAMESPACE/MODEL/TAG. Returns the blob of each kind of layer."""
    blobs = {}

    def layer(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = store / "blobs" / f"sha256-{digest}"
        blobs[kind].parent.mkdir(parents=True, exist_ok=True)
        blobs[kind].write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": layer("config", b"{}")
        | {"mediaType": "application/vnd.docker.container.image.v1+json"},
        "layers": [layer(kind, data) for kind, data in layers.items()] or None,
    }
    path = store / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return blobs


def add_to_lm_studio(folder, repo, model, *names):
    (folder / repo).mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(model, folder / repo / name)
    return folder / repo
