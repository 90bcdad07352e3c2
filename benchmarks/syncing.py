"""Sync 10,000 pages of real files, and then again with one file changed.

`python -m benchmarks.syncing MODEL FOLDER...` copies files from the folders, in a seeded order.
Each size is measured in a process of its own.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.verdicts import verdicts
from llamakv import BlockingDocuments, BlockingEngine

PAGE = 2400
"""The characters of a page: about 400 words."""
_SUFFIXES = (".txt", ".md", ".html", ".pdf", ".docx")
_PARTS = (4, 2, 1)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.syncing", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(_measure(args.model, args.folders[0])))
        return True
    files = sorted(
        {f.resolve() for d in args.folders for f in d.rglob("*") if f.suffix in _SUFFIXES}
    )
    random.Random(0).shuffle(files)
    runs = []
    print("| Pages | Files | First sync | Peak memory added | File | Save | Open |")
    print("|---|---|---|---|---|---|---|")
    for part in _PARTS:
        with tempfile.TemporaryDirectory() as folder:
            for number, file in enumerate(files[: len(files) // part]):
                shutil.copyfile(file, Path(folder, f"{number} {file.name}"))
            command = [sys.executable, "-m", "benchmarks.syncing", args.model, folder, "--child"]
            runs.append(run := json.loads(subprocess.check_output(command)))
        print(
            f"| {run['pages']:,.0f} | {run['files']:,} | {run['first']:.1f} s "
            f"| {run['memory'] / 1e6:.0f} MB | {run['file'] / 1e6:.0f} MB | {run['save']:.2f} s "
            f"| {run['open']:.2f} s |",
            flush=True,
        )
    small, _, large = runs
    text = large["pages"] / small["pages"]
    checks = {f"{large['pages']:,.0f} pages; target 10,000": large["pages"] >= 10_000}
    for name, key in (("Time", "first"), ("Memory", "memory")):
        growth = large[key] / small[key]
        line = f"{name} grew {growth:.2f}x for {text:.2f}x the text; target no faster (20%)"
        checks[line] = growth < 1.2 * text
    for suffix, (pages, seconds) in large["again"].items():
        share = seconds / large["first"]
        line = f"One {suffix} file of {pages:.0f} pages changed: {seconds:.3f} s, {share:.2%}"
        checks[f"{line}; target 2%"] = share < 0.02
    print()
    return verdicts("Syncing a folder", checks)


def _measure(model: str, folder: Path) -> dict[str, object]:
    with BlockingEngine(model) as engine, tempfile.TemporaryDirectory() as scratch:
        docs = engine.documents(Path(scratch, "set"))
        first, memory = _first_sync(docs, folder)
        sizes = {name: len(text) / PAGE for name, text in docs.texts.items()}
        started = time.perf_counter()
        path = docs.save()
        saved = time.perf_counter()
        docs = engine.documents(path)
        opened = time.perf_counter()
        again = {}
        for suffix in _SUFFIXES:
            if names := sorted((n for n in sizes if n.endswith(suffix)), key=sizes.__getitem__):
                name = names[len(names) // 2]
                seconds = statistics.median(_change(docs, folder, name, n) for n in range(3))
                again[suffix] = (sizes[name], seconds)
        return {
            "pages": sum(sizes.values()),
            "files": len(sizes),
            "first": first,
            "memory": memory,
            "file": path.stat().st_size,
            "save": saved - started,
            "open": opened - saved,
            "again": again,
        }


def _first_sync(docs: BlockingDocuments, folder: Path) -> tuple[float, int]:
    """Its seconds, and the most memory that it added, with that of the child that reads PDFs."""
    process, done = psutil.Process(), threading.Event()
    peak = before = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.1):
            try:
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
            except psutil.NoSuchProcess:
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    started = time.perf_counter()
    try:
        docs.sync_folder(folder)
        return time.perf_counter() - started, peak - before
    finally:
        done.set()
        watcher.join()


def _change(docs: BlockingDocuments, folder: Path, name: str, round_: int) -> float:
    """Change the file's text, and time the sync."""
    path, before = folder / name, docs.texts[name]
    if path.suffix == ".pdf":
        import pypdfium2

        pdf = pypdfium2.PdfDocument(path.read_bytes())
        pdf.del_page(0)
        pdf.save(path)
    elif path.suffix == ".docx":
        import docx

        document = docx.Document(str(path))
        document.add_paragraph(f"Revision {round_}.")
        document.save(str(path))
    else:
        path.write_bytes(path.read_bytes() + f"\nRevision {round_}.".encode())
    time.sleep(0.05)
    started = time.perf_counter()
    report = docs.sync_folder(folder)
    seconds = time.perf_counter() - started
    if report.read != [name] or docs.texts[name] == before:
        raise RuntimeError(f"The sync read {report.read}, and {name} had changed.")
    return seconds


if __name__ == "__main__":
    sys.exit(not main())
