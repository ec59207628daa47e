//! Runs this process's side of each benchmark job, once its control connections exist.
//!
//! A *job* is one measurement: a test with its transport, size and options.

use std::net::IpAddr;

use ucs::Result;
use uct::transport::{Features, Registry, settings};

use crate::control::ControlChannel;
use crate::job::Job;
use crate::messages::MessageTest;
use crate::options::Options;
use crate::report::Printer;
use crate::transport::TransportTest;
use crate::{plan, rounds};

pub struct Session<'a> {
    pub options: &'a Options,
    pub registry: &'a Registry,
    pub control: ControlChannel,
    /// The local address of the control connection.
    pub local_address: IpAddr,
}

impl Session<'_> {
    /// Runs the jobs of the command line, and sends each to the server first.
    pub fn run_as_client(mut self, prints_results: bool) -> Result<()> {
        let result =
            plan::create_jobs(self.options, self.registry, self.local_address).and_then(|jobs| {
                let mut printer = Printer::new(self.options, prints_results)?;
                for job in jobs {
                    self.control.send_job(Some(&job))?;
                    self.run_job(&job, &mut printer)?;
                }
                self.control.send_job(None)
            });
        result.map_err(|error| self.control.propagate_error(error))
    }

    /// Runs the jobs that the clients send.
    pub fn run_as_server(mut self, prints_results: bool) -> Result<()> {
        let mut run_jobs = || {
            let mut printer = Printer::new(self.options, prints_results)?;
            while let Some(job) = self.control.receive_job()? {
                self.run_job(&job, &mut printer)?;
            }
            Ok(())
        };
        run_jobs().map_err(|error| self.control.propagate_error(error))
    }

    fn run_job(&mut self, job: &Job, printer: &mut Printer) -> Result<()> {
        let device = self.options.device.as_deref();
        let resource = plan::select_resource(
            self.registry,
            &job.transport,
            device,
            self.local_address,
            Some(&job.device),
        )?;
        let (control, mut settings) = (&mut self.control, self.options.settings());
        if !job.test.is_tagged() {
            let mut test = TransportTest::connect(job, resource, control)?;
            let measurement = rounds::measure(job, &mut test, control, printer)?;
            return printer.print_result(job, [&resource.transport, &resource.name], &measurement);
        }
        if !job.automatic {
            settings.set(settings::TLS.name, &resource.transport);
            if resource.network {
                // A transport that exchanges endpoint addresses, such as RC, needs an auxiliary TCP device for that.
                let needs_auxiliary = resource.capabilities.has(Features::OFFERS);
                let auxiliary_device = plan::find_interface_name(self.local_address)
                    .filter(|_| needs_auxiliary)
                    .unwrap_or_default();
                settings.set(
                    settings::NET_DEVICES.name,
                    format_args!("{},{auxiliary_device}", resource.name),
                );
            }
        }
        let mut test = MessageTest::connect(job, settings, self.options.timeout, control)?;
        let selected = test.selected_transport()?;
        let measurement = rounds::measure(job, &mut test, control, printer)?;
        printer.print_result(job, [&selected.transport, &selected.device], &measurement)
    }
}
