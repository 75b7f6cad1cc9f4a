"""A stand-in for the Hub's data sets on loopback, which the real `datasets` client reads."""

import hashlib
import io
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml

from helpers.loopback import serving


def parquet(rows):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def _files(configs):
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": f"{name}/{split}.parquet"} for split in splits]}
        for name, splits in configs.items()
    ]
    tables = {f"{name}/{split}.parquet": parquet(rows) for name in configs for split, rows in configs[name].items()}
    return {"README.md": f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode(), **tables}


def _sha(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()


class _Hub:
    def __init__(self, sets):
        self.commits = {}
        for spec, configs in sets.items():
            name, _, revision = spec.partition("@")
            commit = (_sha(spec), _files(configs))
            self.commits[name, revision or "main"] = self.commits[name, commit[0]] = commit

    def __call__(self, request, body):
        path = unquote(urlsplit(request.path).path)
        route = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        name, action, revision, inside = route.groups() if route else (None,) * 4
        if (name, revision or "main") not in self.commits:
            known = (name, "main") in self.commits
            return 404, {}, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"}
        sha, files = self.commits[name, revision or "main"]
        entries = [{"type": "file", "path": file, "size": len(files[file]), "oid": _sha(sha, file)} for file in files]
        entries += [
            {"type": "directory", "path": folder, "oid": sha} for folder in {f.rpartition("/")[0] for f in files} - {""}
        ]
        if action == "tree":
            deep = "recursive=true" in request.path.lower()
            parents = {entry["path"]: entry["path"].rpartition("/")[0] for entry in entries}
            return 200, [e for e in entries if parents[e["path"]] == inside or (deep and not inside)], {}
        if action == "paths-info":
            return 200, [entry for entry in entries if entry["path"] in parse_qs(body.decode()).get("paths", ())], {}
        if action != "resolve":
            return 200, {"id": name, "sha": sha, "siblings": [{"rfilename": file} for file in files]}, {}
        if inside not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        content, headers = files[inside], {"X-Repo-Commit": sha, "ETag": f'"{_sha(sha, inside)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return 206, content[int(span[1]) : int(span[2]) + 1], headers
        return 200, content, headers


@contextmanager
def dataset_hub(sets, cache):
    """`sets` is {"owner/name[@revision]": {config: {split: rows}}}. Yields a function that goes offline."""
    from datasets import config
    from huggingface_hub import HfFileSystem, constants

    with serving(_Hub(sets)) as url, pytest.MonkeyPatch.context() as patch:

        def set_offline(offline=True):
            patch.setattr(constants, "HF_HUB_OFFLINE", offline)
            patch.setattr(config, "HF_HUB_OFFLINE", offline)

        set_offline(False)
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache / "hub"))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(config, "HF_ENDPOINT", url)
        patch.setattr(config, "HUB_DATASETS_URL", url + "/datasets/{repo_id}/resolve/{revision}/{path}")
        patch.setattr(config, "HF_DATASETS_CACHE", cache / "datasets")
        patch.setattr(config, "DOWNLOADED_DATASETS_PATH", cache / "downloads")
        patch.setattr(config, "USE_PARQUET_EXPORT", False)  # that is another host
        patch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        HfFileSystem.clear_instance_cache()
        try:
            yield set_offline
        finally:
            HfFileSystem.clear_instance_cache()
