"""A real PostgreSQL on loopback, in a folder of its own."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest


class Postgres:
    def __init__(self):
        found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
        if not any(found):
            pytest.skip("needs PostgreSQL's initdb, on the PATH or from Debian's package")
        self._bin = Path(next(filter(None, found))).resolve().parent
        self._folder, self._names = Path(tempfile.mkdtemp(prefix="volery-pg-")), itertools.count()
        self._as_owner, self._reused = [], None
        if os.geteuid() == 0:  # it refuses to run as root
            # subprocess's `user` would fork, and a fork during a gRPC call can crash the child.
            self._as_owner = ["setpriv", "--reuid=nobody"]
            shutil.chown(self._folder, "nobody")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._url = f"postgresql://volery@127.0.0.1:{self._port}"

    def new_database(self):
        name = f"ledger{next(self._names)}"
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._url}/{name}"

    def emptied_database(self):
        """The same one each time, as every database makes the recovery from a crash longer."""
        self._reused = self._reused or self.new_database()
        with psycopg.connect(self._reused) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self._reused

    @contextlib.contextmanager
    def closed(self, url):
        """That database drops its connections, and takes none. A crash takes longer to mend."""
        name = url.rpartition("/")[2]
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as admin:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
            admin.execute(query, [name])
            yield
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k ''"
        self._run("pg_ctl", "start", "-l", "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *args):
        command = [*self._as_owner, self._bin / program, *args, "-D", "data"]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True)

    def __enter__(self):
        self._run("initdb", "-U", "volery", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)
