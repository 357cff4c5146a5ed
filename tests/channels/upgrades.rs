//! Which handler is told what, when an upgrade meets an end, a timer, a job or a move.

use netloop::codec::Raw;

use crate::probe::*;

#[test]
fn an_end_before_the_upgrade_is_made_is_the_old_handlers() {
    let ends: [(Action, Why); 2] = [(|ch| ch.close(), Finished), (|ch| ch.abort(), Aborted)];
    for (end, expected) in ends {
        let ((mut test, id, old), new) = (simulate(defaults(), Raw, passive), Log::default());
        act(&mut test, id, |ch| {
            ch.upgrade(Raw, new.probe(passive));
            end(ch);
        });
        test.end_input(id);
        assert_eq!((old.events(), new.events()), (vec![Open, Closed(expected)], vec![]));
    }
}

#[test]
fn the_timer_passes_to_the_new_handler() {
    let ((mut test, id, old), new) = (simulate(defaults(), Raw, passive), Log::default());
    act(&mut test, id, |ch| {
        ch.set_timer(secs(1));
        ch.upgrade(Raw, new.probe(passive));
    });
    test.advance(secs(1));
    assert_eq!((old.events(), new.events()), (vec![Open], vec![Open, Timer]));
}

#[test]
fn the_old_handlers_job_comes_back_to_it_first() {
    let (mut test, id, _) = simulate(defaults(), Raw, passive);
    act(&mut test, id, |ch| {
        ch.offload_in_order(|| (), |_: &mut Probe<Raw>, ch, _, ()| ch.write(b"done ")).unwrap();
        ch.upgrade(Raw, Echo);
    });
    test.feed(id, b"echo");
    assert_eq!(test.output(id), b"done echo");
}

#[test]
fn an_upgrade_calls_a_move_off_and_a_move_is_refused_during_one() {
    let ((mut test, id, old), new) = (simulate(defaults(), Raw, passive), Log::default());
    act(&mut test, id, |ch| {
        let (target, same_type) = (ch.loop_handle().clone(), old.probe::<Raw>(passive));
        ch.move_to(&target, &same_type).unwrap();
        ch.upgrade(Raw, new.probe(passive));
        let refusal = ch.move_to(&target, &same_type).unwrap_err().to_string();
        assert_eq!(refusal, "a channel that is being upgraded cannot move");
    });
    test.feed(id, b"a");
    assert_eq!(new.events(), [Open, message("a")]);
}
