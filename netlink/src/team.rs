//! A team's active port, which only generic netlink reports (`linux/if_team.h`).

use crate::channel::Channel;
use crate::error::{Failure, empty_on};
use crate::message::{Attributes, Message, Request};
use crate::{Error, Result};

const GENL_ID_CTRL: u16 = 16;
const CTRL_CMD_GETFAMILY: u8 = 3;
const CTRL_ATTR_FAMILY_ID: u16 = 1;
const CTRL_ATTR_FAMILY_NAME: u16 = 2;
const TEAM_CMD_OPTIONS_GET: u8 = 2;
const TEAM_ATTR_TEAM_IFINDEX: u16 = 1;
const TEAM_ATTR_LIST_OPTION: u16 = 2;
const TEAM_ATTR_OPTION_NAME: u16 = 1;
const TEAM_ATTR_OPTION_DATA: u16 = 4;

/// `struct genlmsghdr`: a command, a version and padding.
type GenericHeader = [u8; 4];

/// The index of the port in use, or 0. `None` if the team uses all its ports, or is gone.
pub(crate) fn active_port(generic: &mut Channel, team: u32) -> Result<Option<u32>> {
    empty_on(&[libc::EINVAL, libc::ENOENT], query(generic, team))
        .map_err(Error::during(format_args!("read the active port of team {team}")))
}

fn query(channel: &mut Channel, team: u32) -> std::result::Result<Option<u32>, Failure> {
    // The family's number changes when its module is loaded again.
    let request = request(GENL_ID_CTRL, CTRL_CMD_GETFAMILY).with(CTRL_ATTR_FAMILY_NAME, b"team\0");
    let family = channel.get(request, |reply| attributes(reply).get(CTRL_ATTR_FAMILY_ID))?;
    let Some(family) = family else { return Ok(None) };
    let is_wanted = |option: &Attributes<'_>| {
        option.text(TEAM_ATTR_OPTION_NAME).is_some_and(|name| name == "activeport")
    };
    let options = self::request(family, TEAM_CMD_OPTIONS_GET).with(TEAM_ATTR_TEAM_IFINDEX, &team);
    channel.get(options, |reply| {
        let mut options = attributes(reply).nested(TEAM_ATTR_LIST_OPTION).items();
        options.find(is_wanted)?.get(TEAM_ATTR_OPTION_DATA)
    })
}

fn request(family: u16, command: u8) -> Request {
    let header: GenericHeader = [command, 1, 0, 0];
    Request::new(family, header)
}

fn attributes(reply: Message<'_>) -> Attributes<'_> {
    reply.split::<GenericHeader>().map(|(_, attributes)| attributes).unwrap_or_default()
}
