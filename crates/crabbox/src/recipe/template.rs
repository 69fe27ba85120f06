//! Filling `{{name}}` so that the value stays text: it never splits, expands or runs.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use crabbox_core::shell::quote;
use crabbox_core::{ErrorKind, Result};

#[derive(Clone, Default)]
pub struct Values(pub BTreeMap<String, String>);

#[derive(Clone, Copy)]
enum Piece<'a> {
    Written(char),
    Value(&'a str),
}

fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl Values {
    /// A comma starts another pair only where `name=` follows it.
    pub fn parse(pairs: &[String], scenario: Option<&str>) -> Result<Self> {
        let mut values = BTreeMap::<String, String>::new();
        for list in pairs {
            let mut current = None;
            for part in list.split(',') {
                match (part.split_once('=').filter(|(name, _)| is_name(name.trim())), current) {
                    (Some((name, value)), _) => {
                        values.insert(name.trim().into(), value.into());
                        current = Some(name.trim());
                    }
                    (None, Some(name)) => values.entry(name.into()).or_default().extend([",", part]),
                    (None, None) => {
                        let error = ErrorKind::Usage.error("--preset-var takes name=value");
                        return Err(
                            error.hint("a name starts with a letter, and may hold digits, `_`, `.` and `-`")
                        );
                    }
                }
            }
        }
        values.extend(scenario.filter(|it| !it.trim().is_empty()).map(|it| ("scenario".into(), it.into())));
        Ok(Self(values))
    }

    /// `key` says where the template stands in the config.
    fn pieces(&self, mut template: &str, key: &str) -> Result<Vec<Piece<'_>>> {
        let mut pieces = Vec::new();
        while let Some(next) = template.chars().next() {
            let placeholder = template.strip_prefix("{{").and_then(|rest| {
                let (name, rest) = rest.split_at(rest.find(['{', '}'])?);
                Some((name, rest.strip_prefix("}}").filter(|_| is_name(name))?))
            });
            let Some((name, rest)) = placeholder else {
                pieces.push(Piece::Written(next));
                template = &template[next.len_utf8()..];
                continue;
            };
            pieces.push(Piece::Value(self.0.get(name).ok_or_else(|| {
                let flag = if name == "scenario" {
                    "--scenario TEXT".into()
                } else {
                    format!("--preset-var {name}=VALUE")
                };
                ErrorKind::Usage
                    .error(format!("{key} needs a value for {{{{{name}}}}}"))
                    .hint(format!("pass {flag}"))
            })?));
            template = rest;
        }
        Ok(pieces)
    }

    pub fn fill(&self, template: &str, key: &str) -> Result<String> {
        let mut text = String::new();
        self.pieces(template, key)?.into_iter().for_each(|piece| piece.add_to(&mut text));
        Ok(text)
    }

    /// Splits as a shell would. Each word comes with the length of its start that was neither quoted nor filled in.
    pub fn fill_words(&self, template: &str, key: &str) -> Result<Vec<(String, usize)>> {
        let malformed = |what| ErrorKind::Usage.error(format!("{key} {what}")).hint("correct its quoting");
        let (mut words, mut open) = (Vec::new(), None);
        // The length is known once the first quote or value is met.
        let mut word: Option<(String, Option<usize>)> = None;
        let mut pieces = self.pieces(template, key)?.into_iter().peekable();
        while let Some(piece) = pieces.next() {
            let is_escape = matches!(piece, Piece::Written('\\')) && open != Some('\'');
            if is_escape && pieces.next_if(|next| matches!(next, Piece::Written('\n'))).is_some() {
                continue;
            }
            if matches!((open, piece), (None, Piece::Written(space)) if space.is_ascii_whitespace()) {
                words.extend(word.take());
                continue;
            }
            let (text, live) = word.get_or_insert_default();
            if matches!(piece, Piece::Value(_) | Piece::Written('\\' | '\'' | '"')) {
                live.get_or_insert(text.len());
            }
            match (open, piece) {
                _ if is_escape => {
                    let escaped = pieces.next().ok_or_else(|| malformed("ends in a backslash"))?;
                    if open.is_some() && !matches!(escaped, Piece::Written('$' | '`' | '"' | '\\')) {
                        text.push('\\');
                    }
                    escaped.add_to(text);
                }
                (None, Piece::Written(quote @ ('\'' | '"'))) => open = Some(quote),
                (Some(quote), Piece::Written(written)) if written == quote => open = None,
                _ => piece.add_to(text),
            }
        }
        if let Some(quote) = open {
            return Err(malformed(&format!("never closes a {quote}")));
        }
        Ok(words.into_iter().chain(word).map(|(text, live)| (text, live.unwrap_or(usize::MAX))).collect())
    }

    /// A value that a shell could read anything into travels in a variable, so no quoting around it can make it code.
    pub fn fill_shell_text(&self, template: &str, key: &str) -> Result<String> {
        let is_inert = |value: &str| {
            !value.is_empty()
                && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-./:@+".contains(&byte))
        };
        let (mut assignments, mut text, mut syntax) = (String::new(), String::new(), Syntax::default());
        for (position, piece) in self.pieces(template, key)?.into_iter().enumerate() {
            let start = text.len();
            match piece {
                Piece::Value(value) if !is_inert(value) => {
                    let name = format!("crabbox_value_{position}");
                    assignments += &format!("{name}={}; ", quote(value).as_bstr());
                    // One word both inside double quotes and outside them.
                    let reference = format!("${{{name}+\"${name}\"}}");
                    text += &syntax.embed(&reference).ok_or_else(|| {
                        let cause =
                            format!("{key} cannot keep {value:?} as text after a backslash, `$` or `<<`");
                        ErrorKind::Usage
                            .error(cause)
                            .hint("put the placeholder in the preset's `env`, and use that variable")
                    })?;
                }
                _ => {
                    piece.add_to(&mut text);
                    text[start..].chars().for_each(|next| syntax.read(next));
                }
            }
        }
        Ok(assignments + &text)
    }
}

impl Piece<'_> {
    fn add_to(self, text: &mut String) {
        match self {
            Self::Written(written) => text.push(written),
            Self::Value(value) => text.push_str(value),
        }
    }
}

/// Enough of the shell's syntax to know whether a `$` would be live at the end of some text.
#[derive(Default)]
struct Syntax {
    /// The characters that would close what is open, innermost last.
    open: Vec<char>,
    /// The last two characters, where they were neither escaped nor quoted.
    last: [Option<char>; 2],
    has_here_document: bool,
}

impl Syntax {
    fn read(&mut self, next: char) {
        let [before, last] = self.last;
        self.has_here_document |= last == Some('<') && before == Some('<') && next != '<';
        let mut is_live = true;
        match (self.open.last(), next) {
            _ if last == Some('\\') => is_live = false,
            (Some(&closer), _) if closer == next => _ = self.open.pop(),
            (Some('\'' | '\n'), _) => is_live = false,
            (Some('"'), '(') if last == Some('$') => self.open.push(')'),
            (_, '`') => self.open.push('`'),
            (Some('"'), _) => is_live = matches!(next, '\\' | '$'),
            (_, '\'' | '"') => self.open.push(next),
            (_, '(') => self.open.push(')'),
            (_, '#') if last.is_some_and(char::is_whitespace) || self.last == [None; 2] => {
                self.open.push('\n')
            }
            // A here-string's third `<`.
            (_, '<') => is_live = self.last != [Some('<'); 2],
            _ => {}
        }
        self.last = [last, Some(if is_live { next } else { 'x' })];
    }

    fn embed(&mut self, reference: &str) -> Option<String> {
        let is_possible = !self.has_here_document && !matches!(self.last[1], Some('\\' | '$'));
        self.last = [Some('x'); 2];
        let quote = if self.open.last() == Some(&'\'') { "'" } else { "" };
        is_possible.then(|| [quote, reference, quote].concat())
    }
}
