import contextlib

import sqlalchemy as sql

from volery.router.accounts.database import Database


@contextlib.contextmanager
def transaction(location):
    with contextlib.closing(Database(str(location))) as database, database.transaction() as db:
        yield db


def audit(location):
    """Each balance, having checked it against the entries; and the charges by label."""
    with transaction(location) as db:
        query = "SELECT tenant, amount, kind, label FROM volery_entries"
        db.execute(sql.text("UPDATE volery_tenants SET balance = balance"))  # holds writers off
        entries = db.execute(sql.text(query)).all()
        balances = dict(db.execute(sql.text("SELECT name, balance FROM volery_tenants")).all())
    for name, balance in balances.items():
        assert balance == sum(x.amount for x in entries if x.tenant == name) >= 0
    charges = {}
    for x in entries:
        if x.kind in ("charge", "refund"):
            charges[x.label] = charges.get(x.label, 0) - x.amount
    return balances, {label: amount for label, amount in charges.items() if amount}
