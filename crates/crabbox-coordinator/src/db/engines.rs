//! SQLite and PostgreSQL behind one narrow interface, which has only integers and text.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use postgres::fallible_iterator::FallibleIterator;
use postgres::types::{IsNull, ToSql, Type, private::BytesMut, to_sql_checked};
use rusqlite::types::{Assign, ValueRef};
use rustls_platform_verifier::BuilderVerifierExt;
use serde::{Deserialize, Serialize};

pub(super) type Fault = Box<dyn std::error::Error + Send + Sync>;
pub(super) type Rows<'a> = &'a mut dyn FnMut(Vec<Cell>) -> Result<(), Fault>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Cell {
    Null,
    Integer(i64),
    Text(String),
}

pub(super) trait Engine: Send {
    /// Parameters are `$1`, `$2` and so on.
    fn each(&mut self, statement: &str, parameters: &[Cell], rows: Rows) -> Result<(), Fault>;
    fn script(&mut self, statements: &str) -> Result<(), Fault>;
    /// Starts a transaction during which no other, on any replica, writes.
    fn begin_writing(&mut self) -> Result<(), Fault>;
    /// Starts one that sees everything as it is now.
    fn begin_snapshot(&mut self) -> Result<(), Fault>;
}

pub(super) fn sqlite(file: &Path) -> Result<Box<dyn Engine>, Fault> {
    let connection = rusqlite::Connection::open(file)?;
    connection.busy_timeout(Duration::from_secs(30))?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864",
    )?;
    Ok(Box::new(connection))
}

impl rusqlite::ToSql for Cell {
    fn to_sql(&self, place: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null => place.assign_null(),
            Self::Integer(number) => place.assign_int(*number),
            Self::Text(text) => place.assign_transient_text(text),
        }
    }
}

impl Engine for rusqlite::Connection {
    fn each(&mut self, statement: &str, parameters: &[Cell], rows: Rows) -> Result<(), Fault> {
        let mut statement = self.prepare_cached(&statement.replace('$', "?"))?;
        let (width, mut found) =
            (statement.column_count(), statement.query(rusqlite::params_from_iter(parameters))?);
        while let Some(row) = found.next()? {
            let cell = |column| match row.get_ref(column)? {
                ValueRef::Null => Ok(Cell::Null),
                ValueRef::Integer(number) => Ok(Cell::Integer(number)),
                _ => row.get(column).map(Cell::Text),
            };
            rows((0..width).map(cell).collect::<Result<_, _>>()?)?;
        }
        Ok(())
    }

    fn script(&mut self, statements: &str) -> Result<(), Fault> {
        Ok(self.execute_batch(statements)?)
    }

    fn begin_writing(&mut self) -> Result<(), Fault> {
        self.script("BEGIN IMMEDIATE")
    }

    fn begin_snapshot(&mut self) -> Result<(), Fault> {
        self.script("BEGIN")
    }
}

struct Postgres {
    client: postgres::Client,
    prepared: HashMap<String, postgres::Statement>,
}

pub(super) fn postgres(config: &postgres::Config) -> Result<Box<dyn Engine>, Fault> {
    let mut config = config.clone();
    config.tcp_user_timeout(Duration::from_secs(30)).keepalives_idle(Duration::from_secs(30));
    // libpq's `prefer` checks no certificate. Here TLS is either verified or not used.
    let mut client = if config.get_ssl_mode() == postgres::config::SslMode::Require {
        let tls = rustls::ClientConfig::builder_with_provider(crabbox_api::http::cryptography());
        let tls = tls.with_safe_default_protocol_versions()?.with_platform_verifier()?.with_no_client_auth();
        config.connect(tokio_postgres_rustls::MakeRustlsConnect::new(tls))
    } else {
        config.connect(postgres::NoTls)
    }?;
    // A replica that freezes must not keep the others from writing.
    client.batch_execute("SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '30s'")?;
    // Each query has an index in its order, whatever the statistics say, and so needs planning only once.
    client.batch_execute("SET plan_cache_mode = force_generic_plan")?;
    client.batch_execute(
        "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off",
    )?;
    Ok(Box::new(Postgres { client, prepared: HashMap::new() }))
}

impl ToSql for Cell {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Fault> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql_checked(kind, out),
            // Its text cannot hold one. JSON escapes it, so this meets only what is searched for.
            Self::Text(text) if text.contains('\0') => {
                text.replace('\0', "\u{fffd}").to_sql_checked(kind, out)
            }
            Self::Text(text) => text.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl Engine for Postgres {
    fn each(&mut self, statement: &str, parameters: &[Cell], rows: Rows) -> Result<(), Fault> {
        if !self.prepared.contains_key(statement) {
            self.prepared.insert(statement.into(), self.client.prepare(statement)?);
        }
        let mut found = self.client.query_raw(&self.prepared[statement], parameters)?;
        while let Some(row) = found.next()? {
            let cell = |column: usize| match *row.columns()[column].type_() {
                Type::INT8 => {
                    row.try_get::<_, Option<_>>(column).map(|it| it.map_or(Cell::Null, Cell::Integer))
                }
                _ => row.try_get::<_, Option<_>>(column).map(|it| it.map_or(Cell::Null, Cell::Text)),
            };
            rows((0..row.len()).map(cell).collect::<Result<_, _>>()?)?;
        }
        Ok(())
    }

    fn script(&mut self, statements: &str) -> Result<(), Fault> {
        Ok(self.client.batch_execute(statements)?)
    }

    fn begin_writing(&mut self) -> Result<(), Fault> {
        // The number is "crabbox" in ASCII. Each statement after the lock must see what its last holder wrote.
        self.script("BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(27991785979932536)")
    }

    fn begin_snapshot(&mut self) -> Result<(), Fault> {
        self.script(
            "SET idle_in_transaction_session_timeout = 0; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
        )
    }
}
