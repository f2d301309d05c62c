"""Contracts other than PathFinder's, and their registry."""

from prmbook.contract import read_last
from prmbook.contracts.registry import CONTRACTS

__all__ = ["CONTRACTS", "read_last"]
