//! What systemd, container runtimes and the kubelet write into the paths of cgroups.

use profiler_report::label::{CGROUP, CONTAINER, CONTAINER_ID, POD_UID, UNIT};

use super::Labels;

const UNIT_TYPES: [&str; 5] = [".service", ".scope", ".socket", ".mount", ".swap"];
/// With the systemd driver. With the cgroupfs driver, most use the id alone.
const RUNTIMES: [&str; 6] = ["", "docker-", "cri-containerd-", "crio-", "libpod-", "nerdctl-"];
const SHORT_ID: usize = 12;

/// Where they nest, the innermost unit and container win.
pub(super) fn labels(path: &str) -> Labels {
    let unit = path.rsplit('/').find(|name| UNIT_TYPES.iter().any(|suffix| name.ends_with(suffix)));
    let container = path.rsplit(['/', ':']).find_map(container_id);
    let pod = path.rsplit(['/', ':']).find_map(pod_uid).filter(|_| path.contains("kubepods"));
    let labels = [
        (CGROUP, Some(path)),
        (UNIT, unit),
        (CONTAINER_ID, container),
        (CONTAINER, container.map(|id| &id[..SHORT_ID])),
        (POD_UID, pod.as_deref()),
    ];
    labels.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect()
}

fn is_hex(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn container_id(name: &str) -> Option<&str> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    RUNTIMES.iter().filter_map(|prefix| name.strip_prefix(prefix)).find(|id| is_hex(id, 64))
}

/// A slice's name has underscores for the dashes, and a static pod's id has neither.
fn pod_uid(name: &str) -> Option<String> {
    let uid = name.strip_suffix(".slice").unwrap_or(name).rsplit_once("pod")?.1.replace('_', "-");
    is_hex(&uid.replace('-', ""), 32).then_some(uid)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const LAYOUTS: [&str; 11] = [
        "/docker/ID",
        "/system.slice/docker-ID.scope",
        "/system.slice/nerdctl-ID.scope",
        "/default/ID",
        "/machine.slice/libpod-ID.scope/container",
        "/libpod_parent/libpod-ID",
        "/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-ID.scope",
        "/kubepods/burstable/podDASHED/crio-ID",
        "/kubepods.slice/kubepods-podUID.slice/crio-ID.scope",
        "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podUID.slice/cri-containerd-ID.scope",
        "/system.slice/containerd.service/kubepods-burstable-podUID.slice:cri-containerd:ID",
    ];

    #[test]
    fn a_unit_is_the_innermost_and_a_monitor_is_no_container() {
        let monitor = format!("libpod-conmon-{}.scope", "a".repeat(64));
        for (path, unit) in [
            ("/", None),
            ("/system.slice", None),
            ("/system.slice/system-getty.slice/getty@tty1.service/payload", Some("getty@tty1.service")),
            ("/user.slice/user-0.slice/user@0.service/app.slice/sync.service", Some("sync.service")),
            (&format!("/machine.slice/{monitor}"), Some(&*monitor)),
        ] {
            let labels = labels(path);
            assert_eq!((labels.get(UNIT).map(String::as_str), labels.get(CONTAINER)), (unit, None));
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn finds_the_container_and_pod_in_every_layout(
            layout in select(&LAYOUTS[..]), id in "[0-9a-f]{64}", uid in "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        ) {
            let labels = labels(&layout.replace("UID", &uid.replace('-', "_")).replace("DASHED", &uid).replace("ID", &id));
            prop_assert_eq!(&labels[CONTAINER_ID], &id);
            prop_assert_eq!(labels.get(POD_UID), layout.contains("kubepods").then_some(&uid));
        }

        #[test]
        fn any_path_is_its_own_label(path in "(/|:|pod|kubepods|é|\\.scope|[0-9a-f]{32}){0,9}") {
            prop_assert_eq!(&labels(&path)[CGROUP], &path);
        }
    }
}
