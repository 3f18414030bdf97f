//! A real Kubernetes control plane on the loopback.

use std::fs::File;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use xtask::tools::kubernetes;

use crate::{Authority, Background, Scratch, free_port, guest, stdout, wait_until};

pub struct Cluster {
    pub port: u16,
    pub node_token: String,
    api_server: Option<Background>,
    _others: Vec<Background>,
    etcd: String,
    authority: Authority,
    pub scratch: Scratch,
}

/// A way to the API server that can be cut while the server runs on.
pub struct Link {
    pub port: u16,
    /// `None` while it is cut.
    connections: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Link {
    pub fn cut(&self) {
        let connections = self.connections.lock().unwrap().take();
        connections.iter().flatten().for_each(|connection| _ = connection.shutdown(Shutdown::Both));
    }

    pub fn mend(&self) {
        *self.connections.lock().unwrap() = Some(Vec::new());
    }
}

fn token() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap().trim().into()
}

impl Cluster {
    pub fn start() -> Self {
        let (admin, [etcd, peer]) = (token(), [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port())));
        let mut cluster = Self {
            port: free_port(),
            node_token: token(),
            api_server: None,
            _others: Vec::new(),
            etcd: etcd.clone(),
            authority: Authority::default(),
            scratch: Scratch::default(),
        };
        let users = format!(
            "{admin},admin,1,system:masters\n{},system:node:guest,2,system:nodes\n",
            cluster.node_token
        );
        std::fs::write(cluster.scratch.path("users"), users).unwrap();
        std::fs::write(cluster.scratch.path("admin"), cluster.kubeconfig(&admin)).unwrap();
        let urls = format!(
            "--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} \
            --initial-advertise-peer-urls={peer} --initial-cluster=default={peer} --unsafe-no-fsync"
        );
        cluster._others.push(cluster.spawn("etcd", &urls));
        cluster.start_api_server();
        cluster
    }

    fn spawn(&self, program: &str, options: &str) -> Background {
        let log = File::create(self.scratch.path(&format!("{program}.log"))).unwrap();
        let mut command = Command::new(kubernetes(program));
        Background::spawn(
            command
                .args(options.split_whitespace())
                .current_dir(self.scratch.path(""))
                .stdout(Stdio::null())
                .stderr(log),
        )
    }

    pub fn start_api_server(&mut self) {
        let [certificate, key] = self.authority.issue(&["127.0.0.1", guest::API_SERVER]);
        let signing = self.scratch.path("signing.key");
        if !std::fs::exists(&signing).unwrap() {
            std::fs::copy(&key, &signing).unwrap();
            std::fs::copy(&certificate, self.scratch.path("signing.crt")).unwrap();
        }
        let options = format!(
            "--etcd-servers={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
            --endpoint-reconciler-type=none --tls-cert-file={certificate} --tls-private-key-file={key} \
            --token-auth-file=users --anonymous-auth=false --authorization-mode=Node,RBAC \
            --service-cluster-ip-range=127.77.0.0/24 --service-account-issuer=https://127.0.0.1 \
            --service-account-key-file=signing.crt --service-account-signing-key-file={signing}",
            self.etcd, self.port
        );
        self.api_server = Some(self.spawn("kube-apiserver", &options));
        wait_until("the API server is ready", || {
            std::thread::sleep(std::time::Duration::from_millis(300));
            let has_exited = self.api_server.as_mut().unwrap().0.try_wait().unwrap().is_some();
            assert!(
                !has_exited,
                "{}",
                std::fs::read_to_string(self.scratch.path("kube-apiserver.log")).unwrap()
            );
            self.tool("kubectl").args(["get", "--raw=/readyz"]).output().unwrap().status.success()
        });
    }

    pub fn link(&self) -> Link {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = Link { port: listener.local_addr().unwrap().port(), connections: Arc::default() };
        link.mend();
        let (connections, port) = (link.connections.clone(), self.port);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(connections) = &mut *connections.lock().unwrap() else { continue };
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                for ends in [[&client, &server], [&server, &client]] {
                    let [mut from, mut to] = ends.map(|end| end.try_clone().unwrap());
                    std::thread::spawn(move || {
                        let _ = std::io::copy(&mut from, &mut to);
                        to.shutdown(Shutdown::Both)
                    });
                }
                connections.push(client);
            }
        });
        link
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    /// What turns a DaemonSet or a Deployment into pods, and puts them on nodes.
    pub fn start_controllers(&mut self) {
        let common = "--kubeconfig=admin --secure-port=0 --leader-elect=false";
        let controllers = "daemonset-controller,deployment-controller,replicaset-controller,serviceaccount-controller,root-ca-certificate-publisher-controller";
        let options =
            format!("{common} --root-ca-file={} --controllers={controllers}", self.authority.certificate());
        self._others
            .extend([self.spawn("kube-controller-manager", &options), self.spawn("kube-scheduler", common)]);
    }

    pub fn authority(&self) -> String {
        self.authority.certificate()
    }

    pub fn kubeconfig(&self, token: &str) -> String {
        serde_json::json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("https://127.0.0.1:{}", self.port), "certificate-authority": self.authority()}}],
            "users": [{"name": "test", "user": {"token": token}}],
        })
        .to_string()
    }

    /// `kubectl` or `helm`, as the administrator.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(kubernetes(name));
        command
            .env("KUBECONFIG", self.scratch.path("admin"))
            .env("HOME", self.scratch.path(""))
            .current_dir(xtask::workspace());
        command
    }

    pub fn kubectl(&self, arguments: &[&str]) -> String {
        stdout(self.tool("kubectl").args(arguments)).trim().into()
    }

    pub fn apply(&self, object: &serde_json::Value) {
        std::fs::write(self.scratch.path("object"), object.to_string()).unwrap();
        self.kubectl(&["apply", "-f", &self.scratch.path("object")]);
    }
}
