//! A generated checkout that looks like source code, and edits to it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crabbox_testkit::{Runner, World};
use fastrand::Rng;

pub struct Project {
    pub world: World,
    pub program: PathBuf,
    pub files: u32,
    random: RefCell<Rng>,
    serial: Cell<u32>,
}

/// A command that prints proof of the latest edits, and what it must print.
pub struct Probe {
    pub script: String,
    pub expected: String,
}

impl Project {
    pub fn generate(program: &Path, files: u32) -> Self {
        let world = World::new(program, Runner::Ssh);
        let mut random = Rng::with_seed(1);
        let word = |_| (0..random.usize(2..10)).map(|_| random.lowercase()).collect();
        let words: Vec<String> = (0..2000).map(word).collect();
        for number in 0..files {
            let mut text = String::new();
            // Most files are small and a few words are common, so it compresses about as code does.
            for _ in 0..skewed(&mut random, 180) + 5 {
                let line: Vec<_> = (0..6).map(|_| words[skewed(&mut random, words.len())].as_str()).collect();
                text += &format!("    {};\n", line.join(" "));
            }
            world.write(path_of(number), text);
        }
        // The threshold sends every blob straight into a pack, where a clone has them too.
        world.sh("git -c core.bigFileThreshold=1 add -A; git commit -qm start; git repack -dq");
        // Git rereads files that are as new as its index.
        world.sh("sleep 1; git update-index -q --refresh --force-write-index");
        Self { world, program: program.into(), files, random: random.into(), serial: Cell::new(0) }
    }

    /// A number that this project has not given out before.
    pub fn serial(&self) -> u32 {
        self.serial.replace(self.serial.get() + 1)
    }

    /// Appends a new line to each of `count` files, spread over the tree.
    pub fn edit(&self, count: u32) -> Probe {
        let stride = self.files / count;
        let first = self.random.borrow_mut().u32(..stride);
        let paths: Vec<_> = (0..count).map(|step| path_of(first + step * stride)).collect();
        let line = format!("// edit {}\n", self.serial());
        for path in &paths {
            let mut file = File::options().append(true).open(self.world.checkout.join(path)).unwrap();
            file.write_all(line.as_bytes()).unwrap();
        }
        Probe { script: format!("tail -qn1 {}", paths.join(" ")), expected: line.repeat(paths.len()) }
    }
}

fn path_of(number: u32) -> String {
    format!("src/part{}/module{}/file{number}.rs", number / 500, number / 20 % 25)
}

/// Below `limit`, and a quarter of it on average.
fn skewed(random: &mut Rng, limit: usize) -> usize {
    (random.f64().powi(3) * limit as f64) as usize
}
