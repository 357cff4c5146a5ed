//! Walks every state that the transitions can reach, and checks what is derived from each.

use std::collections::HashSet;

use super::*;

/// Each changes the state as its caller in the channel does, under that caller's conditions.
const TRANSITIONS: &[fn(&mut State)] = &[
    |it| {
        if it.life.setup() == Setup::Connecting {
            it.life.connect();
            if it.inflow.is_held_by(Hold::Handshake) {
                it.life.begin_handshake();
            }
        }
    },
    |it| {
        if it.life.is_connected() {
            it.inflow.release(Hold::Open);
        }
    },
    |it| {
        if it.permits(Call::AddLayer).is_ok() {
            it.inflow.hold(Hold::Handshake);
            if it.life.is_connected() {
                it.life.begin_handshake();
            }
        }
    },
    |it| {
        if it.life.is_connected() {
            it.life.end_handshake();
            it.inflow.release(Hold::Handshake);
        }
    },
    |it| it.inflow.hold(Hold::Pause),
    |it| _ = it.inflow.release(Hold::Pause),
    |it| {
        if it.may_decode() {
            it.inflow.hold(Hold::Pull);
        }
    },
    |it| _ = it.inflow.release(Hold::Pull),
    |it| {
        if it.may_decode() {
            it.inflow.hold(Hold::TurnInBatch);
        }
    },
    |it| _ = it.inflow.release(Hold::TurnInBatch),
    |it| it.permits(Call::Offload).into_iter().for_each(|()| it.inflow.hold(Hold::Job)),
    |it| _ = it.inflow.release(Hold::Job),
    |it| {
        if it.permits(Call::Move).is_ok() {
            it.life.begin(Activity::Moving);
            it.inflow.hold(Hold::Move);
        }
    },
    |it| _ = it.call_off_move(),
    |it| it.permits(Call::Relay).into_iter().for_each(|()| it.life.begin(Activity::Relaying)),
    |it| it.permits(Call::Detach).into_iter().for_each(|()| it.detach()),
    |it| it.permits(Call::Reserve).into_iter().for_each(|()| it.outflow.owe_replies()),
    State::pay_off_replies,
    |it| it.inflow.put_off_decoding(),
    |it| _ = it.inflow.take_leftover(),
    |it| {
        if it.life.is_connected() {
            let end = it.inflow.exhaust();
            it.inflow.note_hang_up(HangUp::Fin);
            it.inflow.see_end(end);
        }
    },
    |it| {
        if it.may_decode() {
            it.inflow.deliver_end();
        }
    },
    |it| _ = it.inflow.take_hang_up(),
    |it| it.outflow.wait_for(Awaits::Writable),
    |it| it.outflow.wait_for(Awaits::Nothing),
    |it| it.outflow.finish(),
    |it| it.outflow.refuse_write(),
    |it| {
        if it.life.is_connected() {
            it.inflow.note_reset();
            it.break_output(false);
        }
    },
    |it| {
        if it.life.is_connected() {
            it.break_output(true);
        }
    },
    State::close,
    State::fail,
];

fn every_buffers() -> impl Iterator<Item = Buffers> {
    (0..8).map(|n| Buffers { has_input: n & 1 > 0, has_output: n & 2 > 0, has_layers: n & 4 > 0 })
}

/// `None` for a step that only waits, or that ends the channel.
fn after_step(mut state: State, step: Step) -> Option<State> {
    match step {
        Step::Close => state.close(),
        Step::SayGoodbye => state.outflow.say_goodbye(),
        Step::SendFin => state.outflow.send_fin(),
        Step::AwaitPeer | Step::End | Step::Reset | Step::EndBroken => return None,
    }
    Some(state)
}

fn reachable_states() -> HashSet<State> {
    let start = State::new(Origin::Accepted);
    let (mut seen, mut unvisited) = (HashSet::from([start]), vec![start]);
    while let Some(state) = unvisited.pop() {
        let changed = TRANSITIONS.iter().map(|transition| {
            let mut next = state;
            transition(&mut next);
            next
        });
        let stepped = every_buffers().filter_map(|it| after_step(state, state.next_step(it)?));
        unvisited.extend(changed.chain(stepped).filter(|&next| seen.insert(next)));
    }
    seen
}

#[test]
fn every_reachable_state_keeps_the_rules() {
    let states = reachable_states();
    assert!(states.len() > 5000, "only {} states", states.len());
    for state in states {
        state.check_invariants();
        assert_eq!(state.takes_writes(), state.permits(Call::Write).is_ok(), "{state:?}");
        let State { life, inflow, outflow } = state;
        let listens = state.interest().intersects(Interest::READ | Interest::INPUT_END);
        let can_hear = life.is_open() && life.is_connected() && inflow.is_peer_present();
        assert!(
            listens || !can_hear || inflow.awaits_turn(),
            "a hang-up would go unheard in {state:?}"
        );
        for buffers in every_buffers() {
            let step = state.next_step(buffers);
            let is_clean = matches!(step, Some(Step::SayGoodbye | Step::SendFin | Step::End));
            let is_whole = match outflow.stage() {
                OutputStage::Finishing | OutputStage::SayingGoodbye => {
                    !buffers.has_output && !outflow.owes_replies()
                }
                OutputStage::Finished | OutputStage::Broken(Breakage::Harmless) => true,
                _ => false,
            };
            assert!(!is_clean || is_whole, "{step:?} passes a part for the whole in {state:?}");
            let has_input =
                buffers.has_input && inflow.has_undecoded() && !inflow.is_end_delivered();
            let must_deliver = life.is_open() && (has_input || inflow.may_have_more());
            let ends = matches!(step, Some(Step::End | Step::Reset | Step::EndBroken));
            assert!(!(ends && must_deliver), "{step:?} drops input in {state:?}, {buffers:?}");
            // No readiness comes for a broken channel, so it must go on by itself unless it is held.
            let is_stuck = step.is_none() && !state.must_resume(buffers.has_input);
            assert!(!(outflow.is_broken() && is_stuck) || inflow.is_held(), "{state:?} is stuck");
        }
    }
}
