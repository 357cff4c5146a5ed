//! Which work to move where, from loads alone. A load is a share of one loop's time.

/// A loop whose load is below this gives no work away.
const BUSY: f32 = 0.75;

/// Loops that share an even load, and their cores with other threads, can differ by nearly this.
const WIDE_GAP: f32 = 0.4;

/// Loads this close are as good as level.
const NARROW_GAP: f32 = 0.1;

/// The largest part of the gap that one move may shift. Moving all of it would only swap the two loads.
const MOST_OF_GAP: f32 = 0.75;

pub(super) fn is_uneven(own: f32, siblings: &[f32]) -> bool {
    own >= BUSY && siblings.iter().any(|sibling| own - sibling >= WIDE_GAP)
}

/// The loads as they will be after the moves so far.
pub(super) struct Plan {
    pub(super) own: f32,
    pub(super) siblings: Vec<f32>,
}

impl Plan {
    /// Returns the sibling that should take `load`, if one should. The largest must be offered first.
    pub(super) fn place(&mut self, load: f32) -> Option<usize> {
        let (index, least) =
            self.siblings.iter_mut().enumerate().min_by(|a, b| a.1.total_cmp(b.1))?;
        let gap = self.own - *least;
        (gap >= NARROW_GAP && load <= MOST_OF_GAP * gap).then(|| {
            (self.own, *least) = (self.own - load, *least + load);
            index
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moves(loads: &[f32], siblings: &[f32]) -> Vec<Option<usize>> {
        let mut plan = Plan { own: loads.iter().sum(), siblings: siblings.to_vec() };
        let is_uneven = is_uneven(plan.own, siblings);
        loads.iter().map(|&load| plan.place(load).filter(|_| is_uneven)).collect()
    }

    #[test]
    fn work_is_levelled_in_one_step_and_a_lone_heavy_channel_stays() {
        assert_eq!(moves(&[0.25; 4], &[0.0]), [Some(0), Some(0), None, None]);
        assert_eq!(moves(&[0.25; 4], &[0.0; 3]), [Some(0), Some(1), Some(2), None]);
        assert_eq!(moves(&[0.9, 0.05], &[0.0]), [None, Some(0)]);
        assert_eq!(moves(&[0.25; 4], &[0.7]), [None; 4]);
        assert_eq!(moves(&[0.25; 2], &[0.0]), [None; 2]);
    }

    #[test]
    fn steady_loads_come_to_rest() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let mut loops = vec![Vec::new(); random.usize(2..6)];
            for _ in 0..random.usize(1..20) {
                let crowded = random.usize(..loops.len()) / 2;
                loops[crowded].push(random.f32().powi(3));
            }
            let count = loops.len();
            let mut review = |own: usize| {
                loops[own].sort_by(|a, b| b.total_cmp(a));
                let totals: Vec<f32> = loops.iter().map(|it| it.iter().sum()).collect();
                let targets = moves(&loops[own], &totals);
                for (load, target) in std::mem::take(&mut loops[own]).into_iter().zip(&targets) {
                    loops[target.unwrap_or(own)].push(load);
                }
                targets.iter().flatten().count()
            };
            let moved: [usize; 4] = std::array::from_fn(|_| (0..count).map(&mut review).sum());
            assert_eq!(moved[3], 0, "{moved:?} to {loops:?}");
        }
    }
}
