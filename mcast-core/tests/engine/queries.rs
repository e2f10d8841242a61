//! One-shot queries.

use mcast_core::{Engine, Query, QueryError, Records};
use wire::sa::McMemberRecord;

use crate::other_fabrics::{mlx4_proxy, no_member_tables};
use crate::sa::{LINK, group};
use crate::sim::{Fate, Filter, Sim, ms, opensm};

fn ask(sim: &mut Sim, query: Query) -> Result<Records, QueryError> {
    let id = sim.engine.query(sim.now, query);
    sim.run(ms(8000));
    let (answered, result) = sim.engine.poll_query().expect("a result in time");
    assert_eq!((answered, sim.engine.poll_query()), (id, None));
    result
}

#[test]
fn a_group_is_found_by_whichever_method_the_fabric_allows() {
    for filter in [opensm, no_member_tables, mlx4_proxy] as [Filter; 3] {
        let mut sim = Sim::new();
        sim.filter = filter;
        let records = ask(&mut sim, Query::group(LINK.broadcast())).unwrap();
        assert_eq!(McMemberRecord::parse(&records[0]).unwrap().mgid, LINK.broadcast());
        assert_eq!(ask(&mut sim, Query::group(group(1))), Ok(vec![]));
    }
}

#[test]
fn an_ignored_query_is_told_from_a_silent_sa() {
    let mut sim = Sim::new();
    sim.filter = no_member_tables;
    let table = Query::table(wire::sa::Attribute::MC_MEMBER_RECORD, 0, &[]);
    assert_eq!(ask(&mut sim, table.clone()), Err(QueryError::Ignored));
    assert_eq!(sim.engine.sa_reachable(), Some(true));
    sim.usual_fate = Fate::RequestLost;
    assert_eq!(ask(&mut sim, table.clone()), Err(QueryError::NoAnswer));
    sim.show_port(false);
    assert_eq!(ask(&mut sim, table), Err(QueryError::PortDown));
    assert_eq!(sim.engine.sa_reachable(), None);
}

#[test]
fn queries_are_bounded_and_a_cancelled_one_has_no_result() {
    let mut sim = Sim::new();
    let ids: Vec<_> = (0..=Engine::MAX_QUERIES)
        .map(|_| sim.engine.query(sim.now, Query::group(group(1))))
        .collect();
    let last = ids[Engine::MAX_QUERIES];
    assert_eq!(sim.engine.poll_query(), Some((last, Err(QueryError::TooMany))));
    sim.drain();
    ids[1..].iter().for_each(|id| sim.engine.cancel_query(*id));
    sim.run(ms(10_000));
    assert_eq!(sim.engine.poll_query(), Some((ids[0], Ok(vec![]))));
    assert_eq!((sim.engine.poll_query(), sim.sent.len()), (None, 2));
}
