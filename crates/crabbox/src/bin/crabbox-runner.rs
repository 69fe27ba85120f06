//! The helper. It is built with the CLI so that the two are always in step, and links none of it.

fn main() -> std::process::ExitCode {
    crabbox_runner::serve()
}
