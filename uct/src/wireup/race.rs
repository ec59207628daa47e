//! Tries ranked candidates side by side, so that a silent one costs a short head start instead of a timeout. It does
//! no I/O: the caller starts what it is told to, and reports the outcomes.

use std::time::{Duration, Instant};

/// How long a candidate runs alone before the next one starts.
const MAX_HEAD_START: Duration = Duration::from_millis(250);
/// The head starts are shortened so that the last candidate starts within this time.
const MAX_START_SPREAD: Duration = Duration::from_secs(2);

/// The state of one candidate's connection attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status<Endpoint> {
    NotStarted,
    Pending(Endpoint),
    Connected(Endpoint),
    Failed,
}

/// What the caller is to do next. Candidates are named by their rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision<Endpoint> {
    /// Start this candidate, and report it as pending or failed.
    Start(usize),
    /// Use this candidate, and abort the others.
    Finish(usize, Endpoint),
    /// Decide again after the next outcome, or at this time.
    Wait(Option<Instant>),
    /// No candidate is left.
    AllFailed,
}

pub struct Race<Endpoint> {
    /// Best candidate first.
    statuses: Vec<Status<Endpoint>>,
    head_start: Duration,
    /// How long a connected candidate waits for better ones that are still pending.
    grace_period: Duration,
    next_start: Option<Instant>,
    finish_deadline: Option<Instant>,
}

impl<Endpoint: Copy + PartialEq> Race<Endpoint> {
    pub fn new(candidate_count: usize, grace_period: Duration) -> Self {
        let head_start = MAX_HEAD_START.min(MAX_START_SPREAD / candidate_count.max(1) as u32);
        let statuses = vec![Status::NotStarted; candidate_count];
        Self { statuses, head_start, grace_period, next_start: None, finish_deadline: None }
    }

    pub fn statuses(&self) -> &[Status<Endpoint>] {
        &self.statuses
    }

    pub fn set_status(&mut self, rank: usize, status: Status<Endpoint>) {
        self.statuses[rank] = status;
        if status == Status::Failed {
            self.next_start = None;
        }
    }

    /// Returns the rank of the candidate that has `endpoint`.
    pub fn find_rank(&self, endpoint: Endpoint) -> Option<usize> {
        self.statuses.iter().position(|status| {
            [Status::Pending(endpoint), Status::Connected(endpoint)].contains(status)
        })
    }

    /// Returns the endpoints that have been started and have not failed.
    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.statuses.iter().filter_map(|status| match *status {
            Status::Pending(endpoint) | Status::Connected(endpoint) => Some(endpoint),
            _ => None,
        })
    }

    pub fn decide(&mut self, now: Instant) -> Decision<Endpoint> {
        let mut is_better_pending = false;
        for (rank, status) in self.statuses.iter().enumerate() {
            match *status {
                Status::Failed => {}
                Status::Pending(_) => is_better_pending = true,
                Status::Connected(endpoint) => {
                    let deadline = *self.finish_deadline.get_or_insert(now + self.grace_period);
                    return if is_better_pending && now < deadline {
                        Decision::Wait(Some(deadline))
                    } else {
                        Decision::Finish(rank, endpoint)
                    };
                }
                Status::NotStarted
                    if is_better_pending && self.next_start.is_some_and(|start| now < start) =>
                {
                    return Decision::Wait(self.next_start);
                }
                Status::NotStarted => {
                    self.next_start = Some(now + self.head_start);
                    return Decision::Start(rank);
                }
            }
        }
        if is_better_pending { Decision::Wait(None) } else { Decision::AllFailed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE_PERIOD: Duration = Duration::from_millis(500);

    /// Runs a race in simulated time. Each candidate connects or fails after its delay, or stays silent. Returns the
    /// winner and the time of the decision.
    fn simulate(outcomes: &[Option<(u64, bool)>]) -> (Option<usize>, u128) {
        let (start, mut race) = (Instant::now(), Race::new(outcomes.len(), GRACE_PERIOD));
        let (mut now, mut events) = (start, Vec::<(Instant, usize, bool)>::new());
        loop {
            match race.decide(now) {
                Decision::Start(rank) => {
                    race.set_status(rank, Status::Pending(rank));
                    events.extend(outcomes[rank].map(|(delay, connects)| {
                        (now + Duration::from_millis(delay), rank, connects)
                    }));
                }
                Decision::Wait(deadline) => {
                    now = events
                        .iter()
                        .map(|event| event.0)
                        .chain(deadline)
                        .min()
                        .expect("the race hangs");
                    for (_, rank, connects) in events.extract_if(.., |event| event.0 <= now) {
                        race.set_status(
                            rank,
                            if connects { Status::Connected(rank) } else { Status::Failed },
                        );
                    }
                }
                Decision::Finish(rank, _) => return (Some(rank), (now - start).as_millis()),
                Decision::AllFailed => return (None, (now - start).as_millis()),
            }
        }
    }

    #[test]
    fn best_candidate_wins_at_once() {
        assert_eq!(simulate(&[Some((1, true)), Some((0, true))]), (Some(0), 1));
    }

    #[test]
    fn failure_starts_the_next_candidate_without_a_head_start() {
        assert_eq!(simulate(&[Some((1, false)), Some((1, true))]), (Some(1), 2));
        assert_eq!(simulate(&[Some((1, false)), Some((1, false))]), (None, 2));
    }

    #[test]
    fn slower_preferred_candidate_wins_within_the_grace_period() {
        assert_eq!(simulate(&[Some((600, true)), Some((1, true))]), (Some(0), 600));
    }

    #[test]
    fn silent_candidates_cost_bounded_time_whatever_their_number() {
        assert_eq!(simulate(&[None, None, Some((1, true))]), (Some(2), 1001));
        let mut outcomes = vec![None; 200];
        outcomes[199] = Some((1, true));
        assert_eq!(simulate(&outcomes), (Some(199), 2491));
    }
}
