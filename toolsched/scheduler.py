"""`Scheduler`: gathers the tools and settings, and wires them to runs."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from pydantic import BaseModel

from toolsched import formats
from toolsched.core.approvals import Approval
from toolsched.core.calls import Reply, Result
from toolsched.core.claims import Access
from toolsched.core.errors import ConfigError
from toolsched.core.hints import Decision
from toolsched.core.plan import Plan, make_plan
from toolsched.events.event import Event
from toolsched.events.hooks import OnProgress, OnResult, OnStart, as_listeners
from toolsched.events.stream import events_of
from toolsched.formats.offer import offer as definitions_of
from toolsched.localserver.control import with_sign_in_link
from toolsched.mcp.config import McpSource, read_config
from toolsched.mcp.entry import ServerConfig
from toolsched.run import Run, current_run, perform, perform_stream, read_message, unattended
from toolsched.runlog.labels import RunLabels, name_for, name_prefix
from toolsched.runlog.replay import LoggedRun
from toolsched.runlog.shapers import Shaper
from toolsched.runtime.config import BeforeCall, Config
from toolsched.runtime.options import BatchOptions, Default, MessageOptions, Options, checked
from toolsched.runtime.stream import Events, is_stream
from toolsched.runtime.work import Calls, Work
from toolsched.spill.policy import SpillPolicy, check_cap
from toolsched.spill.reader import read_spill_tool
from toolsched.spill.store import Store
from toolsched.threads import block_on, shielded, start_thread, stop_idle_threads
from toolsched.threads.unfinished import Unfinished
from toolsched.tools.caller import current_caller
from toolsched.tools.code.program import CodeLimits, Program
from toolsched.tools.loading import load_tools
from toolsched.tools.offer import Offer
from toolsched.tools.tool import AnyTool
from toolsched.tools.toolbox import Toolbox, as_tool
from toolsched.turns.approvals import Approvals, InScope, any_scope
from toolsched.turns.questions import Answer

if TYPE_CHECKING:
    from toolsched.settings import Settings


logger = logging.getLogger("toolsched")


class Scheduler:
    """Runs batches of tool calls on Prefect. One serves many threads and batches at once.

    An argument that is left out comes from the `TOOLSCHED_*` variables or `toolsched.toml`.

    Args:
        tools: `Tool` objects or plain functions, sync or async.
        max_concurrency: The most calls of one batch that run at once. Zero or less means 10.
        read_only_tools: Names of tools that declare nothing, yet may overlap.
        spill: When and where large results are stored.
        scope: Batches of one scope share limits across processes. `None` shares nothing.
        before_call: Gets each call, checked, before it runs. It returns `None` or `True` to allow
            it, `False` or a reason to deny it, `Ask`, or the call with other arguments.
        offer: Gets a tool's name and a batch's context, and says whether the tool exists for it.
        on_start: Gets each call as it starts.
        on_progress: Gets `(call, done, total, message)` whenever a tool reports progress.
        on_result: Gets each result as it is ready.
        shapers: Functions that decide what the log and the Prefect UI keep.
        references: Whether `$from` and `$literal` count in provider messages.
        code_mode: Adds the tool `run_code`.
        code_limits: What one program may use.
        mcp: A desktop client's `mcpServers` JSON, or its path. The servers start at once.
        mcp_overrides: By server name: `trust_hints`, timeouts, and hints and claims by tool.
        autostart: Whether to start a local Prefect server when none is configured.
        wait_timeout: Seconds that a call waits for a slot of its scope before it is skipped.
        approval_wait: Seconds that a batch waits for approvals; then calls are skipped or pending.
        grace_period: Seconds that calls wait for a timed-out thread before they are skipped.
        backend: `"inprocess"` records nothing on Prefect, and needs no server.
        leases: With `False`, a scope excludes only within this process, and costs no request.
        ui_preview_bytes: How much of each call's arguments and result the UI shows. 0 sends none.
        settings_file: In place of the current folder's `toolsched.toml`. `None` reads no file.
    """

    def __init__(
        self,
        tools: Iterable[AnyTool | Callable[..., Any]] | None = None,
        *,
        max_concurrency: int | None = None,
        read_only_tools: Iterable[str] | None = None,
        spill: SpillPolicy | None = None,
        scope: str | Default | None = Default.SETTING,
        before_call: BeforeCall | None = None,
        offer: Callable[[str, Any], object] | None = None,
        on_start: OnStart | None = None,
        on_progress: OnProgress | None = None,
        on_result: OnResult | None = None,
        shapers: Iterable[Shaper] = (),
        references: bool | None = None,
        code_mode: bool | None = None,
        code_limits: CodeLimits | None = None,
        mcp: McpSource | None = None,
        mcp_overrides: Mapping[str, Mapping[str, Any]] | None = None,
        autostart: bool | None = None,
        wait_timeout: float | None = None,
        grace_period: float | None = None,
        approval_wait: float | None = None,
        backend: Literal["prefect", "inprocess"] | None = None,
        leases: bool | None = None,
        ui_preview_bytes: int | None = None,
        settings_file: str | os.PathLike[str] | Default | None = Default.SETTING,
    ) -> None:
        if callable(shapers) or not all(map(callable, shapers := list(shapers))):
            raise ConfigError("shapers takes a list of functions")
        given = _given(
            max_concurrency=max_concurrency,
            read_only_tools=read_only_tools,
            spill=spill,
            references=references,
            code_mode=code_mode,
            code_limits=code_limits,
            mcp_overrides=mcp_overrides,
            autostart=autostart,
            wait_timeout=wait_timeout,
            grace_period=grace_period,
            approval_wait=approval_wait,
            backend=backend,
            leases=leases,
            ui_preview_bytes=ui_preview_bytes,
        )
        given |= {} if scope is Default.SETTING else {"scope": scope}
        settings = _load_settings(settings_file, given)
        own = load_tools(settings.tools) if tools is None else [as_tool(each) for each in tools]
        store = Store(settings.spill)
        rule = (
            None if offer is None else Offer(offer, settings.read_only_tools, settings.code_limits)
        )
        self._names_scope = scope is not Default.SETTING
        self._submitted = Unfinished()
        with ExitStack() as resources:
            source = settings.mcp if mcp is None else mcp
            if tools is not None and mcp is None and settings_file is Default.SETTING:
                source = _unless_only_found(source)
            configs = read_config(source, settings.home) if source else {}
            served, missing = _connect(configs, settings, resources)
            toolbox = Toolbox(
                _with_built_ins(own + served, settings, store), settings.read_only_tools, missing
            )
            self._resources = resources.pop_all()
        hooks = as_listeners(on_start, on_progress, on_result)
        self._config = Config(settings, toolbox, store, list(shapers), before_call, hooks, rule)

    @property
    def tools(self) -> list[AnyTool]:
        """Every tool, in the order of `definitions`."""
        return list(self._config.toolbox.by_name.values())

    def definitions(
        self, provider: formats.Provider, *, context: Any = None
    ) -> list[dict[str, Any]]:
        """The tools as a provider wants them described, under names that it accepts.

        With `offer`, they are those for `context`, or else for that of the open run.
        """
        run = current_run(self._config)
        toolbox = self._config.toolbox_for(run._context if run and context is None else context)
        return definitions_of(toolbox.by_alias, formats.by_name(provider))

    def schedule(self, calls: Calls) -> Plan:
        """What would overlap, and why. Runs nothing, and needs no server.

        Raises:
            PlanError: An id is empty or repeated, a dependency is unknown, or there is a cycle.
        """
        return plan_of(self, Work.of_calls(calls))

    def execute(self, calls: Calls, **options: Unpack[BatchOptions]) -> list[Result]:
        """Run a batch, and return one result for each call, in input order.

        Args:
            calls: `Call` objects, or dicts of their fields.

        Keyword Args:
            context: Passed to each tool parameter that is annotated `ToolContext`.
            cancel: A `threading.Event`. When it is set, calls are skipped or interrupted.
            batch_id: Makes the batch a turn: sent again under this id, it repeats no write.
            scope: For this batch, in place of the open run's or the scheduler's.
            name: What the Prefect UI and the log call the batch, as `open` does a run.
            tags: Its tags there.
            metadata: Anything else to find it by, such as its user.

        Raises:
            PlanError: The calls' dependencies are wrong, or `batch_id` was used for other calls.
            TurnError: Another process is still running the turn after `wait_timeout`.
            ServerError: No Prefect server is configured or can be started, or it will not do.
        """
        return block_on(self.aexecute(calls, **options))

    async def aexecute(self, calls: Calls, **options: Unpack[BatchOptions]) -> list[Result]:
        """`execute`, with async tools on the caller's event loop."""
        results, _ = await self._perform(Work.of_calls(calls), Options.of(options, BatchOptions))
        return results

    def respond(self, message: Any, **options: Unpack[MessageOptions]) -> Reply:
        """Run the tool calls in a model's message, and return the messages that answer them.

        Whatever the model got wrong comes back as that call's error, with advice.

        Args:
            message: An assistant message or a whole response, as a dict or the SDK's own object.
            options: Those of `execute`, and `references`: whether `$from` counts in this message.
        """
        return block_on(self.arespond(message, **options))

    async def arespond(self, message: Any, **options: Unpack[MessageOptions]) -> Reply:
        """`respond`, with async tools on the caller's event loop."""
        given = Options.of(options)
        read, work = read_message(self._config, current_run(self._config), message, given)
        return read.reply(*await self._perform(work, given))

    def stream(self, message: Any, **options: Unpack[MessageOptions]) -> AsyncIterator[Event]:
        """`arespond`, as an async iterator of `Event`s: what each call does, and last the reply.

        The calls never wait for the reader, and a slow one loses only progress. To leave the loop
        early is to cancel the calls.

        Args:
            message: A whole message, or a provider's stream, whose reads may then start early.
            options: Those of `respond`.

        Raises:
            StreamError: After the reply, if the provider's stream broke.
        """
        if is_stream(message):
            return events_of(partial(self._perform_stream, message, Options.of(options)))
        return events_of(partial(self.arespond, message, **options))

    def open(
        self,
        *,
        scope: str | Default | None = Default.SETTING,
        context: Any = None,
        name: str | None = None,
        tags: Iterable[str] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> Run:
        """One flow run and one log for a whole conversation.

        Args:
            scope: For its batches. By default the scheduler's, or inside a tool that call's.
            context: For its batches, unless they bring their own.
            name: The run's name in the Prefect UI and in its log.
            tags: Its tags there.
            metadata: Anything else to find it by, such as its user.
        """
        return self._new_run(checked(scope), context, RunLabels.of(name, tags, metadata))

    def approvals(self, *, scope: str | Default | None = Default.SETTING) -> list[Approval]:
        """The calls that wait for a person, oldest first: those of `scope`, or else of all."""
        home = self._config.settings.home
        return [with_sign_in_link(home, each) for each in self._approvals().open(_only(scope))]

    def approve(
        self, id: str, *, by: str | None = None, scope: str | Default | None = Default.SETTING
    ) -> Approval:
        """Let a waiting call run, once.

        Args:
            id: That of an `Approval`.
            by: Who has decided, for the log and the form.
            scope: If it is given, an approval of any other scope is unknown.

        Raises:
            ApprovalError: The id is unknown, or another answer came first.
        """
        answer = Answer(decision="approved", via="python", by=by)
        return self._approvals().answer(id, answer, _only(scope))

    def deny(
        self,
        id: str,
        reason: str = "",
        *,
        by: str | None = None,
        scope: str | Default | None = Default.SETTING,
    ) -> Approval:
        """Have a waiting call skipped, and the model told the `reason`. See `approve`."""
        answer = Answer(decision="denied", via="python", by=by, reason=reason)
        return self._approvals().answer(id, answer, _only(scope))

    def replay(self, run_id: str | None = None) -> LoggedRun:
        """A run from its log; by default, the latest.

        Args:
            run_id: The start of its id or of its flow run's, or its log's path.
        """
        from toolsched import backends

        return backends.find_log(self._config.settings, run_id)

    def close(self) -> None:
        """Stop the MCP servers, wait a bounded time for the records, and end idle threads.

        The batches that flows have submitted end first.
        """
        from toolsched import backends

        self._submitted.finish(cancel=_is_interruption(sys.exception()))
        self._resources.close()
        if self._config.settings.backend == "prefect":
            backends.flush()
        stop_idle_threads()

    def __enter__(self) -> Self:
        """Import Prefect and connect to its server, so that the first turn does not have to."""
        return block_on(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        from toolsched import backends

        try:
            await backends.prepare(self._config.settings)
        except BaseException:
            self._resources.close()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _is_interruption(error):
            self._submitted.cancel()
        await shielded(start_thread(self.close), self._submitted.cancel)

    def _approvals(self) -> Approvals:
        from toolsched import backends

        return backends.approvals(self._config.settings, self._config.store)

    async def _perform(self, work: Work, options: Options) -> tuple[list[Result], bool]:
        if not work.requests:
            return [], False
        if run := current_run(self._config):
            return await perform(run, work, options)
        tools = (self._config.toolbox.traits(each.call, each.tool).tool for each in work.requests)
        name = name_for(tool.name if tool else None for tool in tools)
        async with unattended(self._new_run(options.scope, None, options.labels, name)) as run:
            return await perform(run, work, options)

    async def _perform_stream(self, events: Events, options: Options) -> Reply:
        if run := current_run(self._config):
            return await perform_stream(run, events, options)
        async with unattended(self._new_run(options.scope, None, options.labels)) as run:
            return await perform_stream(run, events, options)

    def _new_run(
        self, scope: str | Default | None, context: Any, labels: RunLabels, tools: str = ""
    ) -> Run:
        is_named = scope is not Default.SETTING or self._names_scope
        if scope is Default.SETTING:
            caller = current_caller.get()
            inherits = caller and (caller.scheduler is self._config or not is_named)
            scope = caller.scope if caller and inherits else self._config.settings.scope
        if tools and not labels.name:
            labels = replace(labels, name=name_prefix(scope, self._config.settings.scope) + tools)
        return Run(self._config, scope, context, labels, is_named)


def run_of(scheduler: Scheduler) -> AbstractAsyncContextManager[Run]:
    """The run that is open in this context, or else a new one."""
    run = current_run(scheduler._config)
    return nullcontext(run) if run else unattended(scheduler.open())


def set_tools(scheduler: Scheduler, tools: list[AnyTool], missing: Mapping[str, str]) -> None:
    """Change the tools for the calls to come, in open runs too. On `ConfigError`, none changes."""
    config = scheduler._config
    tools = _with_built_ins(tools, config.settings, config.store)
    config.toolbox = Toolbox(tools, config.settings.read_only_tools, missing)


def work_of(scheduler: Scheduler, message: Any) -> Work:
    """The batch that `respond` would run."""
    return read_message(scheduler._config, None, message, Options())[1]


def plan_of(scheduler: Scheduler, work: Work) -> Plan:
    config, calls = scheduler._config, [request.call for request in work.requests]

    def classify(position: int) -> tuple[Decision, Access]:
        call = calls[position]
        if work.graph.sources[position]:
            traits = config.toolbox.traits(call)
            return traits.decision, traits.access(None)
        traits = config.toolbox.foreseen(call, references=work.references)
        return traits.decision, traits.access(call.arguments)

    return make_plan(calls, work.graph, classify, config.settings.max_concurrency)


def _load_settings(
    file: str | os.PathLike[str] | Default | None, given: dict[str, Any]
) -> "Settings":
    from toolsched.settings import load_settings  # a quarter of the time of `import toolsched`

    if file is Default.SETTING:
        return load_settings(**given)
    return load_settings(None if file is None else Path(file).expanduser(), **given)


def _unless_only_found(source: McpSource | None) -> McpSource | None:
    """A program that brings its own tools gets no servers from the folder that it runs in."""
    from toolsched.settings import FILE, default_file

    trusted = _load_settings(None, {}).mcp if source and default_file() is FILE else source
    if source and not trusted:
        logger.warning(
            "The MCP servers in this folder's toolsched.toml are not started, as the scheduler was "
            "given its tools. To start them, pass settings_file='toolsched.toml'."
        )
    return trusted


def _is_interruption(error: BaseException | None) -> bool:
    return not isinstance(error, Exception | None)


def _only(scope: str | Default | None) -> InScope:
    wanted = checked(scope)
    return any_scope if wanted is Default.SETTING else lambda each: each == wanted


def _given(**arguments: Any) -> dict[str, Any]:
    """A model gives only the fields that were set, so the settings fill in the others."""
    return {
        name: value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value
        for name, value in arguments.items()
        if value is not None
    }


def _connect(
    configs: dict[str, ServerConfig | None], settings: "Settings", resources: ExitStack
) -> tuple[list[AnyTool], dict[str, str]]:
    """The tools of the MCP servers, and why any server has none."""
    if not configs:
        return [], {}
    from toolsched.mcp.overrides import check_servers
    from toolsched.mcp.servers import McpServers

    check_servers(settings.mcp_overrides, configs)
    servers = McpServers(configs, settings.mcp_overrides)
    resources.callback(servers.close)
    return servers.tools, servers.failures


def _with_built_ins(tools: list[AnyTool], settings: "Settings", store: Store) -> list[AnyTool]:
    for tool in tools:
        if not isinstance(tool.spill, bool):
            try:
                check_cap(f"the spill cap of '{tool.name}'", tool.spill, store.root)
            except ValueError as error:
                raise ConfigError(str(error)) from None
    if settings.spill.max_inline_bytes is not None:
        tools = [*tools, read_spill_tool(store)]
    return [*tools, Program(tools, settings.code_limits)] if settings.code_mode else tools
