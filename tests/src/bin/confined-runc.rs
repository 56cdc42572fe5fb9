//! runc for the lab's cluster. It first edits a new container's specification, so that nothing in the container can
//! change a setting of the whole machine, and so that it asks for no cgroup controller, of which a node has none.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use serde_json::{Value, json};

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    if let Some(bundle) = arguments.iter().skip_while(|it| *it != "--bundle").nth(1) {
        let path = Path::new(bundle).join("config.json");
        let mut specification = serde_json::from_slice(&fs::read(&path)?)?;
        confine(&mut specification, Path::new(bundle))?;
        fs::write(path, specification.to_string())?;
    }
    Err(Command::new("runc").args(arguments).exec())
}

fn confine(specification: &mut Value, bundle: &Path) -> io::Result<()> {
    let linux = &mut specification["linux"];
    linux["resources"] = json!({"devices": linux["resources"]["devices"]});
    let mut read_only = linux["readonlyPaths"].as_array().cloned().unwrap_or_default();
    if !read_only.contains(&json!("/proc/sys")) {
        let settings = fs::read_dir("/proc/sys")?.flatten().map(|entry| entry.path());
        read_only.extend(settings.filter(|path| !path.ends_with("net")).map(|path| json!(path)));
    }
    linux["readonlyPaths"] = read_only.into();

    // The chart's init container makes /sys/module writable, so that must not be the real one.
    let modules = bundle.join("modules");
    fs::create_dir_all(&modules)?;
    let mount = json!({"destination": "/sys/module", "type": "bind", "source": modules, "options": ["bind", "ro"]});
    specification["mounts"].as_array_mut().into_iter().for_each(|mounts| mounts.push(mount.clone()));
    Ok(())
}
