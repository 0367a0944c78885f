"""An API server in memory, with resourceVersions, conflicts, paged lists and watches."""

import asyncio
import itertools
import json
from collections import defaultdict

from lease_reaper.kube.api import ApiError

PAGE = 2


def copy(body):
    return json.loads(json.dumps(body))


class ApiServer:
    def __init__(self):
        self.objects = defaultdict(dict)
        # Every change, as the resource, the body and whether it was a deletion.
        self.log = []
        self.changed = asyncio.Event()
        self.observers = []
        self._versions = itertools.count(1)

    def get(self, resource, namespace, name):
        return copy(self.objects[resource].get((namespace, name)))

    def list(self, resource):
        return copy(list(self.objects[resource].values()))

    def create(self, resource, body):
        if _place(body) in self.objects[resource]:
            raise ApiError(409, "It exists already.")
        body = copy(body)
        body["metadata"]["uid"] = f"uid-{next(self._versions)}"
        return self._store(resource, body)

    def replace(self, resource, body):
        self._check_version(resource, body)
        return self._store(resource, copy(body))

    def delete(self, resource, body):
        self._check_version(resource, body)
        self._store(resource, copy(self.objects[resource][_place(body)]), deleted=True)

    def _check_version(self, resource, body):
        stored = self.objects[resource].get(_place(body))
        if stored is None:
            raise ApiError(404, "It does not exist.")
        if stored["metadata"]["resourceVersion"] != body["metadata"]["resourceVersion"]:
            raise ApiError(409, "It has been modified.")

    def _store(self, resource, body, deleted=False):
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self.objects[resource][_place(body)] = body
        if deleted:
            del self.objects[resource][_place(body)]
        if resource.api_version.startswith("ray.io") or resource.plural == "pods":
            self.log.append((resource, body, deleted))
            self.changed.set()
            self.changed = asyncio.Event()
        for observe in self.observers:
            observe(resource, body)
        return copy(body)


def _place(body):
    return body["metadata"]["namespace"], body["metadata"]["name"]


class ApiClient:
    """Stands in for `kube.api.Api`. Each request crosses its replica's link."""

    def __init__(self, server, link):
        self._server = server
        self._link = link

    async def serves(self, resource):
        return await self._link.carry(resource, lambda: True)

    async def get(self, resource, namespace, name):
        return await self._link.carry(resource, lambda: self._server.get(resource, namespace, name))

    async def list(self, resource, namespace, selector=""):
        """List objects. As on a real server, every page shows the state at the first page."""
        items = await self._link.carry(resource, lambda: self._server.list(resource))
        for number, item in enumerate(items):
            if number and number % PAGE == 0:
                await self._link.carry(resource, lambda: None)
            yield item

    async def create(self, resource, body):
        return await self._write(self._server.create, resource, body)

    async def replace(self, resource, body):
        return await self._write(self._server.replace, resource, body)

    async def delete(self, resource, body):
        await self._write(self._server.delete, resource, body)

    async def _write(self, write, resource, body):
        body = copy(body)
        return await self._link.carry(resource, lambda: write(resource, body), writes=True)

    async def watch(self, cache, namespaces):
        """Watch as kopf does: what exists, then each change. Missed deletions go unreported."""
        stores, link = {store.resource: store for store in cache.stores}, self._link
        listed = [(each, body, False) for each in stores for body in self._server.list(each)]
        for resource, body, _ in listed:
            stores[resource].apply(body, deleted=False)
        for position in itertools.count(len(self._server.log)):
            while position == len(self._server.log):
                await self._server.changed.wait()
            if link.happens(0.3):
                await asyncio.sleep(link.chance.uniform(0, 20))
            if link.is_down or link.happens(0.05):
                return
            events = [self._server.log[position]]
            if link.happens(0.2):
                events.append(link.chance.choice(self._server.log[: position + 1]))
            for resource, body, deleted in events:
                stores[resource].apply(copy(body), deleted=deleted)
