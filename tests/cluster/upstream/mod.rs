//! Behaviours that upstream's end-to-end suite checks, written from its titles, with real pods and controllers.
//!
//! This is not that suite, and passing is no claim of conformance. kube-proxy takes the same tests, so that a wrong
//! expectation shows.

mod endpoints;
mod flows;
mod policies;
mod services;
mod stage;

use lab::cluster::Cluster;
use lab::{Mode, Subject};
use libtest_mimic::Trial;
use parking_lot::Mutex;

use self::stage::Stage;
use crate::site::{IPTABLES, KERNEL_MODES, Site, name_of};
use crate::{stories, trial};

/// A behaviour that fails takes it along, so the next gets a new one.
static SHARED: Mutex<Option<(Subject, Site)>> = Mutex::new(None);

pub fn trials() -> Vec<Trial> {
    let behaviours: [(_, fn(&Stage<'_>)); _] = stories![
        services::ports_are_added_changed_and_deleted,
        services::the_type_changes_to_and_from_external_name,
        services::a_service_is_deleted_and_made_again,
        services::another_proxys_label_comes_and_goes,
        services::each_order_of_families_shares_one_selector,
        services::a_balancer_serves_without_node_ports_and_within_ranges,
        services::a_second_service_cidr_is_served,
        endpoints::named_ports_follow_each_pod_and_its_sidecar,
        endpoints::ports_and_addresses_span_slices,
        endpoints::a_pod_sees_its_client_and_reaches_itself,
        endpoints::a_failed_or_evicted_pod_is_refused,
        endpoints::unready_pods_serve_only_if_published,
        endpoints::terminating_pods_are_the_fallback_under_every_policy,
        policies::affinity_holds_switches_and_times_out,
        policies::the_internal_local_policy_holds_on_the_hosts_network,
        policies::the_health_check_follows_the_external_policy,
        policies::traffic_stays_close_and_falls_back,
        policies::a_balancer_loses_nothing_in_a_rolling_update,
        flows::udp_follows_a_replaced_pod,
        flows::udp_starts_when_a_pod_turns_ready,
        flows::large_requests_pass,
        flows::a_segment_outside_the_window_breaks_nothing,
        flows::the_proxy_answers_tunes_and_restarts,
    ];
    let subjects =
        KERNEL_MODES.map(Subject::fairlead).into_iter().chain([IPTABLES, Mode::Nftables].map(Subject::kube_proxy));
    let of_subject = |subject: Subject| {
        let program = if subject.is_fairlead() { "" } else { "kube-proxy-" };
        behaviours.map(|(name, behaviour)| {
            trial(format!("upstream::{program}{}::{name}", name_of(subject.mode)), move || run(subject, behaviour))
        })
    };
    subjects.flat_map(of_subject).collect()
}

fn run(subject: Subject, behaviour: fn(&Stage<'_>)) {
    let shared = SHARED.lock().take().filter(|(former, _)| *former == subject);
    let site = shared.map_or_else(|| start(subject), |(_, site)| site);
    let stage = Stage::new(&site, subject);
    behaviour(&stage);
    stage.clear();
    *SHARED.lock() = Some((subject, site));
}

fn start(subject: Subject) -> Site {
    if !subject.is_fairlead() {
        return Site::on(Cluster::start(name_of(subject.mode)));
    }
    let site = Site::start();
    site.install_chart(subject.mode);
    site
}
