-- A ledger as version 1 stored it. Never edit it: every later version must open it.
BEGIN TRANSACTION;
CREATE TABLE volery_entries ( id INTEGER NOT NULL, tenant TEXT NOT NULL, at DOUBLE NOT NULL, amount BIGINT NOT NULL, kind TEXT NOT NULL, model TEXT NOT NULL, label TEXT NOT NULL, attempt TEXT, once TEXT, PRIMARY KEY (id), FOREIGN KEY(tenant) REFERENCES volery_tenants (name), UNIQUE (attempt), UNIQUE (once) );
INSERT INTO "volery_entries" VALUES(1,'acme',1769817600.0,5000000,'renewal','','',NULL,NULL);
INSERT INTO "volery_entries" VALUES(2,'acme',1769817660.0,-250000,'charge','m','first','a-1','key');
CREATE TABLE volery_keys ( digest TEXT NOT NULL, tenant TEXT NOT NULL, id TEXT NOT NULL, revoked BOOLEAN NOT NULL, PRIMARY KEY (digest), FOREIGN KEY(tenant) REFERENCES volery_tenants (name) );
INSERT INTO "volery_keys" VALUES('6cf9935df2e0760d14ece5e12fb6e818732c9c054685b7d6958489776aa842cb','acme','vk-01234567',0);
CREATE TABLE volery_tenants ( name TEXT NOT NULL, balance BIGINT NOT NULL, budget BIGINT NOT NULL, period_s BIGINT NOT NULL, default_bid BIGINT NOT NULL, max_running BIGINT NOT NULL, tokens_per_minute BIGINT NOT NULL, isolated BOOLEAN NOT NULL, period_start DOUBLE NOT NULL, PRIMARY KEY (name), CHECK (balance >= 0) );
INSERT INTO "volery_tenants" VALUES('acme',4750000,5000000,86400,0,0,0,1,1769817600.0);
CREATE TABLE volery_usage ( tenant TEXT NOT NULL, model TEXT NOT NULL, day TEXT NOT NULL, requests BIGINT NOT NULL, prompt_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL, PRIMARY KEY (tenant, model, day), FOREIGN KEY(tenant) REFERENCES volery_tenants (name) );
INSERT INTO "volery_usage" VALUES('acme','m','2026-01-31',1,10,4,5);
CREATE TABLE volery_version ( version INTEGER NOT NULL );
INSERT INTO "volery_version" VALUES(1);
CREATE TABLE volery_writers ( name TEXT NOT NULL, batch BIGINT NOT NULL, PRIMARY KEY (name) );
INSERT INTO "volery_writers" VALUES('w',1);
CREATE INDEX volery_entries_by_tenant ON volery_entries (tenant, id);
COMMIT;
