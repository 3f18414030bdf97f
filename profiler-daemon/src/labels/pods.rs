//! The pods of this node, from Kubernetes' API server.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use foldhash::HashMap;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{self, DefaultBackoff, Event};
use kube::{Api, Client, ResourceExt};
use profiler_report::label::{CONTAINER, CONTAINER_ID, NAMESPACE, POD, POD_UID, WORKLOAD, WORKLOAD_KIND};
use tokio_stream::StreamExt;

use super::Labels;

/// A pod's last samples are stored after it has gone.
const KEEP_DELETED: Duration = Duration::from_secs(300);
/// A static pod runs under this id, and not under that of its mirror in the API.
const MIRROR: &str = "kubernetes.io/config.mirror";
const GONE: u16 = 410;

struct Known {
    labels: Labels,
    /// Names by id: of each container as it is now, and as it was before its last restart.
    containers: BTreeMap<String, String>,
    deleted: Option<Instant>,
    /// Whether it has been heard of since the last list began.
    is_listed: bool,
}

#[derive(Default)]
struct State {
    by_uid: HashMap<String, Known>,
    failure: Option<String>,
}

/// While the API server is away, what was known stays.
#[derive(Clone, Default)]
pub struct Pods(Arc<Mutex<State>>);

impl Pods {
    /// Uses the pod's own service account, or else `KUBECONFIG`.
    pub(crate) async fn watch(node: &str) -> Result<Self> {
        Self::watch_with(kube::Config::infer().await.context("cannot find the Kubernetes API server")?, node)
    }

    /// For a kubeconfig's text.
    pub async fn watch_by(kubeconfig: &str, node: &str) -> Result<Self> {
        let kubeconfig = kube::config::Kubeconfig::from_yaml(kubeconfig)?;
        Self::watch_with(kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?, node)
    }

    fn watch_with(config: kube::Config, node: &str) -> Result<Self> {
        profiler_proto::choose_tls_provider();
        let api = Api::<Pod>::all(Client::try_from(config)?);
        // From the server's cache: after an outage every node lists at once.
        let of_node = watcher::Config::default().any_semantic().fields(&format!("spec.nodeName={node}"));
        let pods = Self::default();
        let watching = pods.clone();
        tokio::spawn(async move {
            // A watch that resumes is silent until a pod changes. So each failure starts a new one, whose
            // list shows that the server is back.
            for rest in DefaultBackoff::default() {
                let mut events = std::pin::pin!(watcher::watcher(api.clone(), of_node.clone()));
                while let Some(event) = events.next().await {
                    match event {
                        Ok(event) => watching.state().apply(event),
                        // The watch is too old to resume, and the watcher lists anew by itself.
                        Err(watcher::Error::WatchError(status)) if status.code == GONE => {}
                        Err(error) => {
                            watching.state().fail(&error);
                            break;
                        }
                    }
                }
                tokio::time::sleep(rest).await;
            }
        });
        Ok(pods)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic ends the daemon")
    }

    /// Adds what belongs with the `pod_uid` and `container_id` that are there.
    pub fn add_labels(&self, labels: &mut Labels) {
        let state = self.state();
        let Some(pod) = labels.get(POD_UID).and_then(|uid| state.by_uid.get(uid)) else { return };
        let name = labels.get(CONTAINER_ID).and_then(|id| pod.containers.get(id));
        labels
            .extend(name.map(|name| (CONTAINER.into(), name.clone())).into_iter().chain(pod.labels.clone()));
    }

    pub(super) fn lacks_container(&self, labels: &Labels) -> bool {
        let (state, Some(uid), Some(id)) = (self.state(), labels.get(POD_UID), labels.get(CONTAINER_ID))
        else {
            return false;
        };
        state.failure.is_none() && state.by_uid.get(uid).is_none_or(|pod| !pod.containers.contains_key(id))
    }

    /// How many pods there are, and what is wrong.
    pub fn report(&self) -> (usize, Option<String>) {
        let state = self.state();
        let problem = state
            .failure
            .as_ref()
            .map(|error| format!("new pods get no labels, since the API server does not answer: {error}"));
        (state.by_uid.values().filter(|pod| pod.deleted.is_none()).count(), problem)
    }
}

impl State {
    fn fail(&mut self, error: &watcher::Error) {
        if self.failure.replace(error.to_string()).is_none() {
            tracing::warn!("cannot watch the pods: {error}");
        }
    }

    fn apply(&mut self, event: Event<Pod>) {
        match event {
            Event::Apply(pod) | Event::InitApply(pod) => self.learn(&pod, None),
            Event::Delete(pod) => self.learn(&pod, Some(Instant::now())),
            // This comes before the server is asked, and so does not show that it answers.
            Event::Init => return self.by_uid.values_mut().for_each(|pod| pod.is_listed = false),
            // Those that the list lacked were deleted while we did not watch.
            Event::InitDone => {
                for pod in self.by_uid.values_mut().filter(|pod| !pod.is_listed) {
                    pod.deleted.get_or_insert_with(Instant::now);
                }
            }
        }
        self.failure = None;
        self.by_uid.retain(|_, pod| pod.deleted.is_none_or(|deleted| deleted.elapsed() < KEEP_DELETED));
    }

    fn learn(&mut self, pod: &Pod, deleted: Option<Instant>) {
        let (kind, workload) = workload(pod);
        let labels = [
            (POD, pod.name_any()),
            (NAMESPACE, pod.namespace().unwrap_or_default()),
            (WORKLOAD, workload),
            (WORKLOAD_KIND, kind),
        ];
        let lists = pod.status.iter().flat_map(|status| {
            [
                &status.container_statuses,
                &status.init_container_statuses,
                &status.ephemeral_container_statuses,
            ]
        });
        let containers = lists.flatten().flatten().flat_map(|status| {
            let last =
                status.last_state.as_ref().and_then(|state| state.terminated.as_ref()?.container_id.as_ref());
            let ids = status.container_id.iter().chain(last).filter_map(|id| id.rsplit('/').next());
            ids.map(|id| (id.to_owned(), status.name.clone()))
        });
        let known = Known {
            labels: labels.map(|(key, value)| (key.into(), value)).into(),
            containers: containers.collect(),
            deleted,
            is_listed: true,
        };
        self.by_uid.insert(pod.annotations().get(MIRROR).cloned().or(pod.uid()).unwrap_or_default(), known);
    }
}

/// Its kind and name. The owner's owner is told from the names, which needs no right to read them.
fn workload(pod: &Pod) -> (String, String) {
    let mut owners = pod.owner_references().iter();
    let Some(owner) = owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node") else {
        return ("Pod".into(), pod.name_any());
    };
    let (kind, name) = match (&*owner.kind, owner.name.rsplit_once('-')) {
        ("ReplicaSet", Some((name, hash)))
            if pod.labels().get("pod-template-hash").is_some_and(|label| label == hash) =>
        {
            ("Deployment", name)
        }
        // A CronJob adds the minutes since 1970. They are greater than a date of 8 digits.
        ("Job", Some((name, time)))
            if time.len() == 8 && time.parse::<u32>().is_ok_and(|minutes| minutes >= 29_000_000) =>
        {
            ("CronJob", name)
        }
        _ => (&*owner.kind, &*owner.name),
    };
    (kind.into(), name.into())
}
