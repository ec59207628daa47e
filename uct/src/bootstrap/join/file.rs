//! The rendezvous file, which holds a bootstrap server's unique id while that server runs. Only its owner can read it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::process::geteuid;
use ucs::{Context, Error, ProcessBound, Result};

use crate::bootstrap::{Launch, UniqueId};

/// The first line of a rendezvous file. A file without it is never replaced.
const MAGIC: &str = "uct rendezvous\n";

const SETTINGS_HINT: &str = "set UCT_BOOTSTRAP_FILE or UCT_BOOTSTRAP_ID";

/// Returns the default path for a launcher's job: in the temporary directory for a job on one node, and otherwise
/// under the home directory, which the nodes of most clusters share.
pub fn get_default_path(launch: &Launch) -> Result<PathBuf> {
    let create_error =
        |reason| Error::invalid("no default rendezvous file", reason).with_hint(SETTINGS_HINT);
    let name =
        launch.job_id.file_name().ok_or_else(|| create_error("no launcher provides a job id"))?;
    if launch.is_single_node {
        return Ok(std::env::temp_dir().join(format!("uctrs-{}-{name}", geteuid().as_raw())));
    }
    let home =
        std::env::home_dir().ok_or_else(|| create_error("the user has no home directory"))?;
    Ok(home.join(".cache/uctrs/rendezvous").join(name))
}

/// Returns the id in the file at `path`, or `None` if the file does not exist.
pub fn read_id(path: &Path) -> Result<Option<UniqueId>> {
    let subject = describe_path(path);
    // NFS caches a negative lookup until the directory is opened again.
    let _ = File::open(get_directory(path));
    // Opening a FIFO would block without `O_NONBLOCK`.
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    let file = match File::options().read(true).custom_flags(flags).open(path) {
        Err(error) if is_not_found(&error) => return Ok(None),
        result => result.context(&subject)?,
    };
    let mut bytes = Vec::new();
    let max_len = (MAGIC.len() + UniqueId::MAX_LEN) as u64;
    let metadata = match (&file).take(max_len).read_to_end(&mut bytes).and_then(|_| file.metadata())
    {
        Err(error) if is_not_found(&error) => return Ok(None),
        result => result.context(&subject)?,
    };
    let create_error =
        |reason| Error::invalid(&subject, reason).with_hint("remove it, or use another path");
    let text = str::from_utf8(&bytes).ok().and_then(|text| text.strip_prefix(MAGIC));
    let text = text.ok_or_else(|| create_error("exists and is not a rendezvous file".into()))?;
    if !is_private(&metadata) {
        let (uid, mode) = (metadata.uid(), metadata.mode() & 0o777);
        return Err(create_error(format!("not private to this user: uid={uid}, mode={mode:04o}")));
    }
    text.parse().context(&subject).map(Some)
}

/// Removes the file at `path` if it still holds `id`.
pub fn remove_if_unchanged(path: &Path, id: &UniqueId) -> Result<()> {
    if read_id(path)?.as_ref() != Some(id) {
        return Ok(());
    }
    match fs::remove_file(path) {
        Err(error) if !is_not_found(&error) => Err(error).context(describe_path(path)),
        _ => Ok(()),
    }
}

/// A rendezvous file that this process has created. Dropping it removes the file, except in a forked child.
pub struct PublishedFile {
    _guard: ProcessBound<RemoveOnDrop>,
}

/// The path of a published rendezvous file, and the id that was written to it.
struct RemoveOnDrop {
    path: PathBuf,
    id: UniqueId,
}

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        let _ = remove_if_unchanged(&self.path, &self.id);
    }
}

impl PublishedFile {
    /// Creates the file atomically. Returns `None` if `path` already exists.
    pub fn create(path: &Path, id: &UniqueId) -> Result<Option<Self>> {
        let (subject, directory) = (describe_path(path), get_directory(path));
        DirBuilder::new().recursive(true).mode(0o700).create(directory).context(&subject)?;
        let temporary_path =
            directory.join(format!(".uctrs-{:016x}", u64::from_le_bytes(ucs::random())));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&temporary_path);
        let linked =
            write_id(file.context(&subject)?, id).map(|()| fs::hard_link(&temporary_path, path));
        let _ = fs::remove_file(&temporary_path);
        match linked.context(&subject)? {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(None),
            result => result.context(&subject)?,
        }
        Ok(Some(Self {
            _guard: ProcessBound::new(RemoveOnDrop { path: path.into(), id: id.clone() }),
        }))
    }
}

/// Writes `id` and closes `file`, which sends the bytes to an NFS server.
fn write_id(mut file: File, id: &UniqueId) -> Result<()> {
    if !is_private(&file.metadata().context("reading its mode")?) {
        return Err(
            Error::unavailable("its file system", "ignores mode 0600").with_hint(SETTINGS_HINT)
        );
    }
    writeln!(file, "{MAGIC}{id}").context("writing")
}

/// Returns the subject of errors about the file at `path`.
pub fn describe_path(path: &Path) -> String {
    format!("rendezvous file {}", path.display())
}

fn get_directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o077 == 0
}

fn is_not_found(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}
