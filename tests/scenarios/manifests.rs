//! Objects from files.

use std::fs;
use std::io::Write;
use std::time::Duration;

use crate::node::report;
use crate::support::*;

scenarios! {
    a_folder_is_followed: own_feature(),
    kubectl_output_is_read: own_feature().in_one_mode(),
    a_bad_file_is_named_and_its_last_good_state_serves: own_feature().in_one_mode(),
    a_file_that_is_still_being_written_is_not_read: own_feature().in_one_mode(),
    a_config_map_update_is_followed: own_feature().in_one_mode(),
    names_from_files_stay_text: own_feature(),
}

fn a_folder_is_followed(lab: &Lab<'_>) {
    let [web, dns] = [Tcp, Udp].map(|it| lab.service(it.name(), it).exposed().to(&[&lab.a]));
    save(&lab.folder.join("web.yaml"), &web.objects());
    fs::write(lab.folder.join("notes.txt"), "not: [a manifest").unwrap();
    let proxy = start_on_manifests(lab, &lab.folder);
    lab.outside.reaches(&web.node_port(&lab.node1), &[&lab.a]);

    let list = json!({"apiVersion": "v1", "kind": "List", "items": dns.objects()});
    fs::write(lab.folder.join("dns.json"), format!("{list:#}")).unwrap();
    lab.client.reaches(&dns.cluster(), &[&lab.a]);

    // Saving the same objects again must write nothing.
    let (generation, skipped) =
        (nftables_generation(&lab.node1), proxy.metrics().sum("fairlead_skipped_updates_total"));
    save(&lab.folder.join("web.yaml"), &web.objects());
    proxy.counts("fairlead_skipped_updates_total", skipped + 3.0);
    assert_eq!(nftables_generation(&lab.node1), generation);

    fs::remove_file(lab.folder.join("web.yaml")).unwrap();
    lab.client.reaches(&web.external(), &[lab.elsewhere]);
    lab.client.reaches(&dns.cluster(), &[&lab.a]);
}

fn kubectl_output_is_read(lab: &Lab<'_>) {
    let web = lab.apply(lab.service("web", Tcp).exposed().external_local().to(&[&lab.a, &lab.b]));
    let (path, kubectl, kubeconfig) = (lab.folder.join("all.yaml"), program("kubectl"), lab.api.kubeconfig("admin"));
    let kinds = "services,endpointslices,nodes,namespaces,servicecidrs";
    lab.node1.sh(&format!(
        "{kubectl:?} --kubeconfig {kubeconfig:?} --cache-dir /run/cache get {kinds} -A -o yaml --show-managed-fields > {path:?}"
    ));

    let proxy = start_on_manifests(lab, &path);
    lab.outside.reaches_as(&web.balancer(), &[&lab.a], Seen::Client);
    lab.client.reaches(&web.cluster(), &[&lab.a, &lab.b]);
    assert_eq!(report(lab, &["status"]).1["warnings"], json!([]));

    fs::write(&path, fs::read_to_string(&path).unwrap().replace("sessionAffinity:", "sessionAffinty:")).unwrap();
    proxy.logs("Service lab/web: the field \"spec.sessionAffinty\" has no effect; did you mean sessionAffinity?");
    eventually("status has the warning", || {
        let (status, state) = report(lab, &["status"]);
        require(status == 1 && state["warnings"][0]["reason"] == "Misspelling", state)
    });
}

fn a_bad_file_is_named_and_its_last_good_state_serves(lab: &Lab<'_>) {
    let [web, other] = ["web", "other"].map(|name| lab.service(name, Tcp).to(&[&lab.a]));
    let path = lab.folder.join("web.yaml");
    save(&path, &web.objects());
    let proxy = start_on_manifests(lab, &lab.folder);

    fs::write(&path, "").unwrap();
    proxy.logs("the file has become empty");
    let moved = documents(&web.clone().to(&[&lab.b]).objects());
    fs::write(&path, &moved[..moved.len() - 30]).unwrap();
    proxy.logs("web.yaml\" error=\"line 6:");
    save(&lab.folder.join("other.yaml"), &other.objects());
    lab.client.reaches(&other.cluster(), &[&lab.a]);
    lab.client.reaches(&web.cluster(), &[&lab.a]);
    assert_eq!(proxy.metrics().sum("fairlead_bad_manifests"), 1.0);

    // After a restart the last good state is in the kernel alone.
    drop(proxy);
    let proxy = Proxy::spawn(&lab.node1, &mut manifests_command(lab, &lab.folder));
    proxy.logs("bad manifest");
    holds_for(Duration::from_millis(300), "the old rules serve", || {
        lab.client.reaches(&web.cluster(), &[&lab.a]);
        Ok(())
    });
    fs::write(&path, moved).unwrap();
    lab.client.reaches(&web.cluster(), &[&lab.b]);
}

fn a_file_that_is_still_being_written_is_not_read(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp).to(&[&lab.a]);
    let path = lab.folder.join("web.yaml");
    save(&path, &web.objects());
    let _proxy = start_on_manifests(lab, &path);
    let moved = web.clone().to(&[&lab.b]);

    // The slices alone are a valid file, in which the Service is gone.
    let mut file = fs::File::create(&path).unwrap();
    file.write_all(documents(&moved.slices()).as_bytes()).unwrap();
    holds_for(Duration::from_millis(1500), "the old state serves", || {
        let outcome = lab.client.probe_with(None, web.cluster().addresses[0], Tcp, Duration::from_secs(5));
        require(outcome.backend() == Some("a"), &outcome)
    });
    file.write_all(documents(&[moved.object]).as_bytes()).unwrap();
    drop(file);
    lab.client.reaches(&web.cluster(), &[&lab.b]);
}

fn a_config_map_update_is_followed(lab: &Lab<'_>) {
    let web = lab.service("web", Tcp);
    let publish = |backend: &Host| {
        let version = format!("..{}", backend.name);
        fs::create_dir(lab.folder.join(&version)).unwrap();
        save(&lab.folder.join(&version).join("web.yaml"), &web.clone().to(&[backend]).objects());
        std::os::unix::fs::symlink(version, lab.folder.join("..next")).unwrap();
        fs::rename(lab.folder.join("..next"), lab.folder.join("..data")).unwrap();
    };
    publish(&lab.a);
    std::os::unix::fs::symlink("..data/web.yaml", lab.folder.join("web.yaml")).unwrap();
    let _proxy = start_on_manifests(lab, &lab.folder);
    lab.client.reaches(&web.cluster(), &[&lab.a]);

    publish(&lab.b);
    lab.client.reaches(&web.cluster(), &[&lab.b]);
}

fn names_from_files_stay_text(lab: &Lab<'_>) {
    let odd = lab.service("we\"b\\ -j DROP\nCOMMIT\n*filter é", Tcp).exposed().external_local().to(&[&lab.a]);
    let rival = lab.service("zz", Tcp).with(json!({"externalIPs": odd.object["spec"]["externalIPs"]}));
    save(&lab.folder.join("odd.yaml"), &[odd.objects(), rival.objects()].concat());
    let proxy = start_on_manifests(lab, &lab.folder);

    lab.client.reaches(&odd.cluster(), &[&lab.a]);
    let (_, body) = lab.outside.gets_status((lab.node1.addresses[V4], odd.health_check_port()).into(), "/", 200);
    assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["service"]["name"], *odd.name);
    proxy.logs("AddressConflict");
    assert!(proxy.log().lines().all(|line| line.starts_with("20")), "{}", proxy.log());
}
