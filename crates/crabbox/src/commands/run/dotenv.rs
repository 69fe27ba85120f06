//! Dotenv files. Nothing in one is expanded or run, and no error repeats a value.

use std::path::Path;

use crabbox_core::shell::is_variable_name;
use crabbox_core::{Context, ErrorKind, Result};

use crate::config::file::read_text;

pub fn read(file: &Path) -> Result<Vec<(String, String)>> {
    let text = read_text(file).context(ErrorKind::Usage, || format!("read {}", file.display()));
    let text = text.map_err(|error| error.hint("--env-from-profile takes UTF-8 lines of NAME=value"))?;
    parse(&text.replace("\r\n", "\n").replace('\r', "\n")).map_err(|name| {
        let error = ErrorKind::Usage.error(format!("{}: the value of {name} is malformed", file.display()));
        error.hint("put the whole value in one pair of quotes, with nothing but a comment after it")
    })
}

/// Lines that assign nothing are skipped, so that a shell profile will do. Fails with a variable's name.
fn parse(mut text: &str) -> Result<Vec<(String, String)>, String> {
    let mut variables = Vec::new();
    while !text.is_empty() {
        let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
        let (before, _) = line.split_once('=').unwrap_or_default();
        text = match before.split_whitespace().collect::<Vec<_>>()[..] {
            [name] | ["export", name] if is_variable_name(name.as_bytes()) => {
                let (value, rest) = value(&text[before.len() + 1..], before.trim() != name).ok_or(name)?;
                variables.push((name.into(), value));
                rest
            }
            _ => rest,
        };
    }
    Ok(variables)
}

/// The value that starts `text`, and the lines after it.
fn value(text: &str, is_exported: bool) -> Option<(String, &str)> {
    let quoted = text.trim_start_matches([' ', '\t']);
    if !quoted.starts_with(['"', '\'']) {
        let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
        let end = [" #", "\t#"].into_iter().filter_map(|comment| line.find(comment)).min();
        let value = line[..end.unwrap_or(line.len())].trim();
        // A shell would end the value there, and a dotenv library would not.
        let is_ambiguous = value.contains("; ") || (is_exported && value.contains([' ', ';']));
        return (!line.contains('\0') && !is_ambiguous).then(|| (value.into(), rest));
    }
    let (mut value, mut open, mut characters) = (String::new(), None, quoted.chars());
    while let Some(character) = characters.next() {
        match (open, character) {
            (None, '\n') => break,
            (None, ' ' | '\t') => {
                let rest: String = characters.by_ref().take_while(|&next| next != '\n').collect();
                matches!(rest.trim().chars().next(), None | Some('#')).then_some(())?;
                break;
            }
            (None, '"' | '\'') => open = Some(character),
            (Some(quote), _) if character == quote => open = None,
            (None | Some('"'), '\\') => match characters.next()? {
                'n' => value.push('\n'),
                escaped @ ('"' | '\\' | '$' | '`') => value.push(escaped),
                '\'' if open.is_none() => value.push('\''),
                other => value.extend(['\\', other]),
            },
            (None, _) => return None,
            _ => value.push(character),
        }
    }
    (open.is_none() && !value.contains('\0')).then_some((value, characters.as_str()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_are_read_as_written_and_never_expanded() {
        let text = "# c\nexport A = a#b # c\nif x; then\nB='$(x)\n'\\''y' # c\nC=\"q\\\"\\n\\d\"\nD=\n";
        let expected = [("A", "a#b"), ("B", "$(x)\n'y"), ("C", "q\"\n\\d"), ("D", "")];
        assert_eq!(super::parse(text).unwrap(), expected.map(|(name, value)| (name.into(), value.into())));
        for malformed in ["A='secret\nB=1", r#"A="{"k": 1}""#, "A='a' 'b'", "export A=1 B=2", "A=1; export A"]
        {
            assert_eq!(super::parse(malformed), Err("A".into()), "{malformed}");
        }
    }
}
