"""`doctor`, `drain`, `resume` and `prune`: the commands that look after the queue."""

import argparse
from functools import partial
from typing import Literal

from wattshed.cli.output import print_result, terminal_width
from wattshed.cli.parsing import Parser
from wattshed.cli.queue.session import connect
from wattshed.config.home import Home
from wattshed.model.errors import WattshedError
from wattshed.model.text import counted
from wattshed.model.units import parse_duration
from wattshed.model.views import Finding
from wattshed.report.devices import devices_table
from wattshed.report.table import render_table


def configure_doctor(parser: Parser) -> None:
    parser.describe(_doctor, "wattshed doctor", "wattshed doctor --gpu")
    parser.add_flag(
        "--gpu", "instead, test this machine's free GPUs under load, for up to a minute"
    )
    parser.add_json()


def configure_drain(parser: Parser) -> None:
    _configure_draining(parser, "drain")


def configure_resume(parser: Parser) -> None:
    _configure_draining(parser, "resume")


def configure_prune(parser: Parser) -> None:
    parser.describe(_prune, "wattshed prune --older-than 7d")
    text = "since the job ended (default: the setting keep_jobs, 30d)"
    parser.add("--older-than", "DURATION", text, parse_duration)
    parser.add_flag("--mine", "only your jobs; needs no admin")
    parser.add_json()


def _configure_draining(parser: Parser, name: str) -> None:
    parser.describe(partial(_drain, name == "resume"), f"wattshed {name}", f"wattshed {name} gpu1")
    parser.add("names", "NODE_OR_DEVICE", "default: every node", nargs="*")
    parser.add_json()


def _doctor(arguments: argparse.Namespace) -> int:
    findings = _test_gpus() if arguments.gpu else _examine_queue()
    rows = [(each["status"], each["topic"], each["message"]) for each in findings]
    print_result(arguments.json, findings, render_table(("STATUS", "TOPIC", "FINDING"), rows))
    return int(any(each["status"] == "problem" for each in findings))


def _examine_queue() -> list[Finding]:
    try:
        return connect().ask("doctor")
    except WattshedError as error:
        return [{"topic": "daemon", "status": "problem", "message": str(error)}]


def _test_gpus() -> list[Finding]:
    from wattshed.cluster.this_node import this_node
    from wattshed.node.self_test import self_test

    node = this_node(home := Home())
    return self_test(Home(node.folder, home.system), node.settings, node.name)


def _drain(resume: bool, arguments: argparse.Namespace) -> None:
    devices = connect().ask("drain", names=arguments.names, resume=resume)
    gpus = [device for device in devices if device["type"] != "CPU"]
    print_result(arguments.json, devices, devices_table(gpus or devices, terminal_width()))


def _prune(arguments: argparse.Namespace) -> None:
    op: Literal["prune", "prunemine"] = "prunemine" if arguments.mine else "prune"
    result = connect().ask(op, older_than_s=arguments.older_than)
    text = f"Pruned {counted(result['pruned'], 'job')}. Their energy stays in the totals."
    print_result(arguments.json, result, text)
