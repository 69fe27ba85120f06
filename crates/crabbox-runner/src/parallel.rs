//! Spreading work on a sorted list over the cores, keeping neighbours together.

use std::thread;

const MOST_THREADS: usize = 8;
const FEWEST_ITEMS_A_THREAD: usize = 500;

/// Calls `work` on consecutive slices of `items`, and joins the results in order.
pub fn map_slices<T: Sync, R: Send, E: Send>(
    items: &[T],
    work: impl Fn(&[T]) -> Result<Vec<R>, E> + Sync,
) -> Result<Vec<R>, E> {
    if items.len() < 2 * FEWEST_ITEMS_A_THREAD {
        return work(items);
    }
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let (first, rest) = items.split_at(items.len().div_ceil(threads).max(FEWEST_ITEMS_A_THREAD));
    thread::scope(|scope| {
        let others: Vec<_> = rest.chunks(first.len()).map(|slice| scope.spawn(|| work(slice))).collect();
        let mut results = work(first)?;
        for other in others {
            results.extend(join(other)?);
        }
        Ok(results)
    })
}

pub fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
