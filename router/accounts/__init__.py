"""Tenants and their money, in whole micro-credits.

ledger.py is the database. account.py is one tenant's caps and open bids in this router, and bank.py
keeps the two in step. billing.py takes one request from its key to its charge. prices.py says what
tokens cost, in pico-credits, and usage.py takes them to the ledger. statements.py reads it back.
"""
