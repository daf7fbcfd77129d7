"""`wattshed power`: setup, restore, helper and sweep."""

import argparse

from wattshed.cli.output import print_json
from wattshed.cli.parsing import add_json_option, describe
from wattshed.model.text import printable

_GROUP = "wattshed"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "examples:\n  sudo wattshed power setup\n  wattshed power sweep -- python train.py"
    )
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, add, summary in [
        ("setup", _setup, "allow power control: install the root helper and turn control on"),
        ("restore", _restore, "put back every setting whose holder has gone"),
        ("helper", _helper, "run the root helper in the foreground, where there is no systemd"),
    ]:
        sentence = f"{summary[0].upper()}{summary[1:]}."
        add(actions.add_parser(name, help=summary, description=sentence))


def _setup(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--group", default=_GROUP, help="who may use it (default: %(default)s)")
    parser.add_argument("--user", help="whose queue (default: whoever ran sudo)")
    parser.add_argument("--home", metavar="FOLDER", help="that queue's WATTSHED_HOME")
    parser.add_argument("--root", metavar="FOLDER", help="only lay out the files, under FOLDER")
    parser.add_argument("--remove", action="store_true", help="undo it all but the group")
    describe(parser, _run_setup, "sudo wattshed power setup", "sudo wattshed power setup --remove")


def _run_setup(arguments: argparse.Namespace) -> int:
    from wattshed.cli.power_setup import run_setup

    return run_setup(arguments)


def _restore(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)
    describe(parser, _run_restore, "wattshed power restore")


def _run_restore(arguments: argparse.Namespace) -> int:
    from wattshed.hardware.knobs.client import restore_orphans

    outcomes = restore_orphans()
    if arguments.json:
        print_json([outcome._asdict() for outcome in outcomes])
    else:
        lines = [printable(one.message[0].upper() + one.message[1:]) for one in outcomes]
        print("\n".join(lines) or "Nothing to restore.")
    return int(any(one.outcome == "failed" for one in outcomes))


def _helper(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--group", default=_GROUP, help="who may use it (default: %(default)s)")
    describe(parser, _run_helper, "sudo wattshed power helper --group video")


def _run_helper(arguments: argparse.Namespace) -> int:
    from wattshed.hardware.knobs.helper import Helper

    Helper(arguments.group).run()
    return 0
