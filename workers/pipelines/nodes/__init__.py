"""The kinds of node. Each lays out its own part of a tensor program."""
