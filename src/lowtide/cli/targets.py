import importlib.util
import json

from lowtide.cli.options import AsJson


def command(as_json: AsJson = False) -> None:
    """List the targets, and what is installed."""
    from lowtide.targets import TARGETS

    rows = {
        name: {
            "precisions": list(entry.precisions),
            "compiles": entry.can_compile,
            "runs": entry.can_run,
            "install": None if entry.is_installed else entry.remedy,
            "summary": entry.summary,
        }
        for name, entry in TARGETS.items()
    }
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    width = 2 + max(len(", ".join(entry.precisions)) for entry in TARGETS.values())
    print(f"{'target':16}{'precisions':{width}}{'status':15}")
    for name, entry in TARGETS.items():
        status = "missing" if not entry.can_compile else "installed" if entry.can_run else "compiles only"
        remedy = f" ({entry.remedy})" if rows[name]["install"] else ""
        print(f"{name:16}{', '.join(entry.precisions):{width}}{status:15}{entry.summary}{remedy}")
    if not importlib.util.find_spec("torch"):
        print("\nCompiling for any of them needs PyTorch too: pip install 'lowtide[torch]'")
