"""`cluster`: one queue for several machines."""

import argparse
import sys
from contextlib import suppress
from getpass import getpass

from wattshed.cli.output import note, print_json, print_result
from wattshed.cli.parsing import Parser
from wattshed.cli.queue.session import connect
from wattshed.cluster.joining import DEFAULT_PORT, Ticket, create_cluster, join_cluster, read_ticket
from wattshed.cluster.leaving import leave_cluster
from wattshed.config.home import Home
from wattshed.model.text import counted
from wattshed.report.table import render_table

_MAX_INPUT_CHARACTERS = 1 << 16


def configure(parser: Parser) -> None:
    parser.describe(_status, "wattshed cluster init", "wattshed cluster status")
    init = parser.add_subcommand("init", "make this the head, and print the ticket that joins")
    init.describe(_init, "wattshed cluster init --address 10.0.0.1")
    join = parser.add_subcommand("join", "join a head, with a ticket that is pasted or piped in")
    join.describe(_join, "wattshed cluster join", "wattshed cluster join < ticket.txt")
    leave = parser.add_subcommand("leave", "take this node, or the named one, out of the cluster")
    leave.describe(_leave, "wattshed cluster leave birch")
    status = parser.add_subcommand("status", "list the nodes")
    status.describe(_status, "wattshed cluster status")
    for each in (init, join, leave, status):
        each.add_json()
    for each in (init, join):
        each.add("--address", "IP", "where the other nodes reach this one")
        each.add("--name", "NAME", "this node's name (default: the host's)")
    source = init.add_mutually_exclusive_group()
    source.add_argument("--port", type=int, metavar="N", help=f"for Ray (default {DEFAULT_PORT})")
    source.add_argument("--ray", metavar="HOST:PORT", help="use a Ray cluster that this node is in")
    leave.add("node", "NODE", "default: this one", nargs="?")
    leave.add_flag("--force", "even if it is out of reach; its jobs are lost")


def _init(arguments: argparse.Namespace) -> None:
    home = Home()
    own = create_cluster(home, arguments.name, arguments.address, arguments.port, arguments.ray)
    ticket = own.secret and str(Ticket(own.head, own.secret, home.system))
    join = f"{'sudo ' * home.system}wattshed cluster join"
    # For a script. The shell's own echo keeps the ticket out of every process's arguments.
    command = ticket and f"echo {ticket} | {join}"
    if arguments.json:
        print_json({"head": own.head, "ticket": ticket, "command": command})
    elif command:
        note("This node is the head. Whoever has this ticket can run anything on every node.")
        if sys.stdout.isatty():  # A person would leave the command in their shell's history.
            note(f'On each other machine, run "{join}", and paste it when asked.')
            print(ticket)
        else:
            note("On each other machine, run:")
            print(command)
    else:
        print(
            f"Every node of the Ray cluster at {own.head} will join. See: wattshed cluster status"
        )


def _join(arguments: argparse.Namespace) -> None:
    own = join_cluster(Home(), read_ticket(_ask_for_ticket()), arguments.name, arguments.address)
    result = {"head": own.head, "name": own.name, "address": own.address}
    print_result(arguments.json, result, f"{own.name} has joined the cluster at {own.head}.")


def _ask_for_ticket() -> str:
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(_MAX_INPUT_CHARACTERS).decode(errors="replace")
    with suppress(EOFError, UnicodeError):
        return getpass("Paste the ticket (it is not shown): ")
    return ""


def _leave(arguments: argparse.Namespace) -> None:
    result = leave_cluster(connect(), arguments.node, arguments.force)
    lost = f" {counted(len(result['lost']), 'job')} lost." if result["lost"] else ""
    print_result(arguments.json, result, f"{result['left']} has left the cluster.{lost}")


def _status(arguments: argparse.Namespace) -> None:
    connection = connect()
    nodes = connection.ask("nodes")
    if connection.ask("status")["role"] is None:
        note("This node is in no cluster. To start one: wattshed cluster init")
    header = ("NAME", "ROLE", "ADDRESS", "STATE", "GPUS", "CPUS", "JOBS")
    rows = [
        (n["name"], n["role"], n["address"], n["state"], n["gpus"], n["cpus"], len(n["jobs"]))
        for n in nodes
    ]
    table = render_table(header, [list(map(str, row)) for row in rows], right=header[4:])
    print_result(arguments.json, nodes, table)
