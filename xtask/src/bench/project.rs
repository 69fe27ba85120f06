//! A checkout, generated to look like source code or cloned, and edits to it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crabbox_testkit::{Runner, World};
use fastrand::Rng;

pub struct Project {
    pub world: World,
    pub program: PathBuf,
    pub name: String,
    /// The files that may be edited.
    paths: Vec<String>,
    /// Those in which the two branches differ.
    switched: Cell<Option<String>>,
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
        // Into a pack, where a clone has its objects too.
        world.sh("git -c core.compression=1 add -A; git commit -qm start; git repack -adq --window=0");
        Self::new(world, program, format!("{files} files"))
    }

    pub fn clone_of(program: &Path, repository: &Path) -> Self {
        let world = World::new(program, Runner::Ssh);
        world.sh(&format!("rm -rf .git; git clone -q {repository:?} ."));
        let name = format!("Real, {} files", world.sh("git ls-files").lines().count());
        Self::new(world, program, name)
    }

    fn new(world: World, program: &Path, name: String) -> Self {
        // Git rereads files that are as new as its index.
        world.sh("sleep 1; git update-index -q --refresh --force-write-index");
        let listing = world.sh("git ls-files -s | awk '/^100/ && NF == 4 { print $4 }' | grep -x '[a-zA-Z][a-zA-Z0-9_/-]*[.][a-z]*'");
        let (paths, random) = (listing.lines().map(String::from).collect(), Rng::with_seed(2).into());
        Self {
            world,
            program: program.into(),
            name,
            paths,
            switched: None.into(),
            random,
            serial: Cell::new(0),
        }
    }

    /// A number that this project has not given out before.
    pub fn serial(&self) -> u32 {
        self.serial.replace(self.serial.get() + 1)
    }

    /// Appends a new line to each of `count` files, spread over the tree.
    pub fn edit(&self, count: usize) -> Probe {
        self.switched.set(None);
        let stride = self.paths.len() / count;
        let first = self.random.borrow_mut().usize(..stride);
        let paths: Vec<_> = (0..count).map(|step| &*self.paths[first + step * stride]).collect();
        let line = format!("// edit {}\n", self.serial());
        for path in &paths {
            let mut file = File::options().append(true).open(self.world.checkout.join(path)).unwrap();
            file.write_all(format!("\n{line}").as_bytes()).unwrap();
        }
        Probe { script: format!("tail -qn1 {}", paths.join(" ")), expected: line.repeat(paths.len()) }
    }

    pub fn commit(&self, count: usize) -> Probe {
        let probe = self.edit(count);
        self.world.sh("git commit -qam edits");
        probe
    }

    /// Goes to the other of two branches that differ in `count` files.
    pub fn switch(&self, count: usize) -> Probe {
        let script = self.switched.take().unwrap_or_else(|| {
            self.world
                .sh("git commit -qam edits --allow-empty; git switch -qc other$(git rev-list --count --all)");
            self.commit(count).script
        });
        self.world.sh("git switch -q -");
        self.switched.set(Some(script.clone()));
        Probe { expected: self.world.sh(&script), script }
    }
}

fn path_of(number: u32) -> String {
    format!("src/part{}/module{}/file{number}.rs", number / 500, number / 20 % 25)
}

/// Below `limit`, and a quarter of it on average.
fn skewed(random: &mut Rng, limit: usize) -> usize {
    (random.f64().powi(3) * limit as f64) as usize
}
