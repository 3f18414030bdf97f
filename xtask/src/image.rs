//! An OCI image of one layer, as an archive that containerd, Podman and Docker all load.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{output, run};

const OCI: &str = "application/vnd.oci.image";

/// The same files give the same bytes.
pub fn tar(archive: &Path, folder: &Path, members: &[&str]) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args(["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "-caf"]);
    run(tar.arg(archive).arg("-C").arg(folder).args(members))
}

pub fn write(archive: &Path, root: &Path, name: &str, entrypoint: &str) -> Result<()> {
    let layout = archive.with_extension("layout");
    let (blobs, draft) = (layout.join("blobs/sha256"), layout.join("draft"));
    std::fs::create_dir_all(&blobs)?;
    let keep_draft = |kind: &str| -> Result<(String, String)> {
        let (digest, size) =
            (output(Command::new("sha256sum").arg(&draft))?[..64].to_owned(), draft.metadata()?.len());
        std::fs::rename(&draft, blobs.join(&digest))?;
        Ok((format!(r#""mediaType":"{OCI}.{kind}","digest":"sha256:{digest}","size":{size}"#), digest))
    };
    tar(&draft, root, &["."])?;
    let (layer, layer_digest) = keep_draft("layer.v1.tar")?;
    let process = format!(r#""config":{{"Entrypoint":["{entrypoint}"],"Env":["PATH=/usr/bin"]}}"#);
    let layers = format!(r#""rootfs":{{"type":"layers","diff_ids":["sha256:{layer_digest}"]}}"#);
    std::fs::write(&draft, format!(r#"{{"architecture":"amd64","os":"linux",{process},{layers}}}"#))?;
    let (config, config_digest) = keep_draft("config.v1+json")?;
    let head = format!(r#""schemaVersion":2,"mediaType":"{OCI}.manifest.v1+json""#);
    std::fs::write(&draft, format!(r#"{{{head},"config":{{{config}}},"layers":[{{{layer}}}]}}"#))?;
    let (manifest, _) = keep_draft("manifest.v1+json")?;

    let names =
        format!(r#""io.containerd.image.name":"{name}","org.opencontainers.image.ref.name":"{name}""#);
    let for_docker = format!(
        r#"[{{"Config":"blobs/sha256/{config_digest}","RepoTags":["{name}"],"Layers":["blobs/sha256/{layer_digest}"]}}]"#
    );
    std::fs::write(
        layout.join("index.json"),
        format!(r#"{{"schemaVersion":2,"manifests":[{{{manifest},"annotations":{{{names}}}}}]}}"#),
    )?;
    std::fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    std::fs::write(layout.join("manifest.json"), for_docker)?;
    tar(archive, &layout, &["blobs", "index.json", "manifest.json", "oci-layout"])?;
    Ok(std::fs::remove_dir_all(layout)?)
}
