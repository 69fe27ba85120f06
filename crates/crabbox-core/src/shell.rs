//! Keeping text as text inside shell commands.

/// One POSIX shell word that expands to exactly `text`.
pub fn quote(text: impl AsRef<[u8]>) -> Vec<u8> {
    let pieces: Vec<_> = text.as_ref().split(|&byte| byte == b'\'').collect();
    [b"'", pieces.join(br"'\''".as_slice()).as_slice(), b"'"].concat()
}

/// A call of `program`, which is shell text, with each argument quoted.
pub fn call<A: AsRef<[u8]>>(program: &str, arguments: impl IntoIterator<Item = A>) -> Vec<u8> {
    let mut line = program.as_bytes().to_vec();
    for argument in arguments {
        line.push(b' ');
        line.extend(quote(argument));
    }
    line.push(b'\n');
    line
}

/// A command that has `sh` run `script`, and that reads the same in sh, zsh, fish and csh.
///
/// Those shells agree only on single quotes around plain characters, so the rest is octal.
pub fn for_any_login_shell(script: &[u8]) -> String {
    let mut command = String::from(r#"exec sh -c 'eval "$(printf " "#);
    for &byte in script {
        if byte.is_ascii_alphanumeric() || b" -_./=:;,<>&|()[]{}*?+#@".contains(&byte) {
            command.push(byte as char);
        } else {
            command.push_str(&format!("\\{byte:03o}"));
        }
    }
    command + r#"")"'"#
}

pub fn is_variable_name(name: &[u8]) -> bool {
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_both_quotings() {
        let mut random = fastrand::Rng::with_seed(1);
        let special = b"'\"\\$`!%\n ";
        let mut byte = || if random.bool() { special[random.usize(..special.len())] } else { random.u8(1..) };
        let words: Vec<Vec<u8>> = (0..200).map(|length| (0..length % 20).map(|_| byte()).collect()).collect();
        let command = for_any_login_shell(&call(r"printf '%s\0'", &words));
        let output = std::process::Command::new("sh").args(["-c", &command]).output().unwrap();
        assert_eq!(output.stdout, [words.join(&0), vec![0]].concat());
    }
}
