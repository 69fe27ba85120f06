//! What the rest of the coordinator says to a connection.

use crabbox_api::Time;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::engines::{Cell, Engine, Fault};
use crate::refusal::{Outcome, Refusal};

pub struct Sql<'a> {
    pub(super) engine: &'a mut dyn Engine,
    pub(super) has_written: bool,
    /// The connection is not to be used again.
    pub(super) has_failed: bool,
}

pub(super) fn unavailable(fault: Fault) -> Refusal {
    let causes = std::iter::successors(Some(&*fault as &dyn std::error::Error), |cause| cause.source());
    Refusal::unavailable("the database", Vec::from_iter(causes.map(ToString::to_string)).join(": "))
}

impl Cell {
    pub fn json(value: &impl Serialize) -> Self {
        Self::Text(serde_json::to_string(value).expect("what is stored is JSON"))
    }

    pub fn integer(&self) -> i64 {
        if let Self::Integer(number) = self { *number } else { 0 }
    }

    pub fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }
}

impl From<i64> for Cell {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl From<Time> for Cell {
    fn from(time: Time) -> Self {
        Self::Integer(time.0)
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Cell {
    fn from(text: &T) -> Self {
        Self::Text(text.as_ref().into())
    }
}

impl<'a> Sql<'a> {
    pub(super) fn on(engine: &'a mut dyn Engine) -> Self {
        Self { engine, has_written: false, has_failed: false }
    }

    pub(super) fn with(&mut self, work: impl FnOnce(&mut dyn Engine) -> Result<(), Fault>) -> Outcome<()> {
        work(self.engine).inspect_err(|_| self.has_failed = true).map_err(unavailable)
    }

    pub fn run(&mut self, statement: &str, parameters: &[Cell]) -> Outcome<()> {
        self.has_written = true;
        self.rows(statement, parameters).map(drop)
    }

    pub fn rows(&mut self, statement: &str, parameters: &[Cell]) -> Outcome<Vec<Vec<Cell>>> {
        let mut rows = Vec::new();
        let mut keep = |row| {
            rows.push(row);
            Ok(())
        };
        self.with(|engine| engine.each(statement, parameters, &mut keep)).map(|()| rows)
    }

    /// The first column of the first row.
    pub fn cell(&mut self, statement: &str, parameters: &[Cell]) -> Outcome<Cell> {
        Ok(self.rows(statement, parameters)?.into_iter().flatten().next().unwrap_or(Cell::Null))
    }

    /// The first column of each row, as JSON.
    pub fn docs<T: DeserializeOwned>(&mut self, statement: &str, parameters: &[Cell]) -> Outcome<Vec<T>> {
        let read =
            |row: &Vec<Cell>| serde_json::from_str(row[0].text()).map_err(|cause| unavailable(cause.into()));
        self.rows(statement, parameters)?.iter().map(read).collect()
    }

    /// The newest documents of a `selection`, among those whose columns have the given values. An empty value allows any.
    ///
    /// The first with a value chooses the index, together with the state. So the column that fewest share comes first.
    pub fn newest<T: DeserializeOwned>(
        &mut self,
        selection: &str,
        age: &str,
        wanted: &[(&str, &str)],
        limit: i64,
    ) -> Outcome<Vec<T>> {
        let wanted = Vec::from_iter(wanted.iter().filter(|(_, value)| !value.is_empty()));
        let last_key = wanted.iter().position(|(column, _)| column.ends_with("state")).unwrap_or(0);
        let (mut conditions, mut order) = (String::new(), String::new());
        for (position, (column, _)) in wanted.iter().enumerate() {
            let at = position + 1;
            conditions += &match position {
                // As a range that leads the order, it leaves a planner no other index.
                _ if position == last_key => {
                    order = format!("{column} DESC, ");
                    format!(" AND {column} BETWEEN ${at} AND ${at}")
                }
                0 => format!(" AND {column} = ${at}"),
                _ => format!(" AND {column} || '' = ${at}"),
            };
        }
        let parameters = Vec::from_iter(wanted.iter().map(|(_, value)| value.into()).chain([limit.into()]));
        let tail = format!("ORDER BY {order}{age} DESC LIMIT ${}", parameters.len());
        self.docs(&format!("SELECT doc FROM {selection} WHERE TRUE{conditions} {tail}"), &parameters)
    }

    /// Empty if it is not set.
    pub fn fact(&mut self, name: &str) -> Outcome<String> {
        Ok(self.cell("SELECT value FROM facts WHERE name = $1", &[name.into()])?.text().into())
    }

    pub fn set_fact(&mut self, name: &str, value: impl ToString) -> Outcome<()> {
        let statement =
            "INSERT INTO facts VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        self.run(statement, &[name.into(), value.to_string().into()])
    }

    pub fn note<T: DeserializeOwned>(&mut self, kind: &str, name: &str) -> Outcome<Option<T>> {
        let statement = "SELECT doc FROM notes WHERE kind = $1 AND name = $2 AND expires_at > $3";
        Ok(self.docs(statement, &[kind.into(), name.into(), Time::now().into()])?.pop())
    }

    /// `source` is whoever it counts against.
    pub fn set_note(
        &mut self,
        [kind, name, source]: [&str; 3],
        expires_at: Time,
        doc: &impl Serialize,
    ) -> Outcome<()> {
        let statement = "INSERT INTO notes VALUES ($1, $2, $3, $4, $5) \
            ON CONFLICT (kind, name) DO UPDATE SET expires_at = excluded.expires_at, doc = excluded.doc";
        self.run(statement, &[kind.into(), name.into(), source.into(), expires_at.into(), Cell::json(doc)])
    }
}
