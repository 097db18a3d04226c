"""Finds the examples in the docs. Run it at a release, to print that release's section of released/examples.md."""

import hashlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests" / "released"


def pages_in(root):
    return {page: page.read_text(encoding="utf-8") for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]}


def blocks(pages, language):
    return {
        f"{page.name}-{i}": code
        for page, text in pages.items()
        for i, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text, flags=re.DOTALL))
    }


def commands(pages):
    """Returns each distinct command of ours in a shell block, with the `printf` that writes its input."""
    text = re.sub(r"  +#.*", "", "".join(blocks(pages, "sh").values()))
    return sorted(set(re.findall(r"^(?:printf .*\n)?(?:ggml-paged|llama-server) .*", text, re.MULTILINE)))


def benchmarks(pages):
    """Returns the benchmark commands that the text names. They take too long to run."""
    return sorted({found for text in pages.values() for found in re.findall(r"`(ggml-paged bench [^`]*)`", text)})


def programs(pages, c_folder):
    """Returns the name of each Python and C example, by a digest of its code. Comments and spacing do not count."""
    sources = {
        name: re.sub(r"(^| )#.*", "", code, flags=re.MULTILINE) for name, code in blocks(pages, "python").items()
    }
    sources |= {path.name: re.sub("//.*", "", path.read_text("utf-8")) for path in sorted(c_folder.glob("*.c"))}
    return {hashlib.sha256("".join(code.split()).encode()).hexdigest()[:12]: name for name, code in sources.items()}


def section(root, earlier):
    """Returns the record of the examples in the checkout `root` that the text `earlier` does not have yet."""
    pages, known = pages_in(root), {RELEASED: earlier}
    shell = "\n".join(command for command in commands(pages) if command not in commands(known))
    lines = [f"- `{command}`" for command in benchmarks(pages) if command not in benchmarks(known)]
    lines += [
        f"- {digest} {name}" for digest, name in programs(pages, root / "examples").items() if digest not in earlier
    ]
    return "\n".join(["```sh", shell, "```", "", *lines])


if __name__ == "__main__":
    print(section(ROOT, (RELEASED / "examples.md").read_text(encoding="utf-8")))
